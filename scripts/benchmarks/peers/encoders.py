"""Fine-tuning a pretrained encoder in PyTorch."""

import time
from pathlib import Path
from typing import Any

from timing import rate


def _encoder(name: str, batch: int) -> tuple[Any, dict[str, Any]]:
    import torch
    import transformers

    labels = {"labels": torch.arange(batch) % 2}
    if "dinov2" in name:
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        return model, labels | {"pixel_values": torch.randn(batch, 3, 224, 224)}
    tokens = torch.randint(1000, 9000, (batch, 64))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return model, labels | {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def encoder_torch(folder: Path, name: str, batch: str) -> float:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, inputs = _encoder(name, int(batch))
    inputs = {key: tensor.to(device) for key, tensor in inputs.items()}
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), 2e-5, fused=True)

    def work() -> None:
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return rate(work, 1, 6)


def encoder_trainer(folder: Path, name: str, batch: str) -> float:
    import transformers

    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **named: Any) -> None:
            times.append(time.perf_counter())

    model, inputs = _encoder(name, int(batch))
    rows = [{key: tensor[n] for key, tensor in inputs.items()} for n in range(int(batch))]
    settings = transformers.TrainingArguments(
        str(folder / "theirs"),
        per_device_train_batch_size=int(batch),
        max_steps=12,
        max_grad_norm=0,
        save_strategy="no",
        disable_tqdm=True,
    )
    transformers.Trainer(model, settings, train_dataset=rows * 12, callbacks=[Clock()]).train()
    return (len(times) - 3) / (times[-1] - times[2])
