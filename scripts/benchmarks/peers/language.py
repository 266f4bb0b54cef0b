"""Language models in PyTorch: training, LoRA and generation."""

import json
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from timing import rate


def _gpt(mode: str, dtype: str, shape: str) -> tuple[Any, Any, Any]:
    """nanoGPT with fused attention and fused AdamW: its loss, its optimizer and its step."""
    import torch
    from torch import nn

    layers, heads, width, context, vocabulary, _ = map(int, shape.split(","))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
            pairs = (1, 3), (1, 1), (1, 4), (4, 1)
            self.qkv, self.out, self.up, self.down = (
                nn.Linear(a * width, b * width, bias=False) for a, b in pairs
            )

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            qkv = (
                self.qkv(self.norms[0](x))
                .view(len(x), context, 3, heads, -1)
                .permute(2, 0, 3, 1, 4)
            )
            mixed = nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
            x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
            return x + self.down(nn.functional.gelu(self.up(self.norms[1](x))))

    tokens, positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
    body = nn.Sequential(*(Block() for _ in range(layers)), nn.LayerNorm(width, bias=False))
    parameters = list(nn.ModuleList([tokens, positions, body]).to(device).parameters())
    for matrix in (p for p in parameters if p.dim() == 2):
        nn.init.normal_(matrix, std=0.02)
    for block in body[:-1]:
        for layer in (block.out, block.down):
            nn.init.normal_(layer.weight, std=0.02 / (2 * layers) ** 0.5)
    groups = [
        {"params": [p for p in parameters if p.dim() == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, 1e-3, (0.9, 0.99), fused=True)

    def loss(window: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            logits = body(tokens(window[:, :-1]) + positions.weight) @ tokens.weight.T
            return nn.functional.cross_entropy(logits.flatten(0, 1), window[:, 1:].flatten())

    forward = torch.compile(loss) if mode == "compiled" else loss

    def step(window: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        value = forward(window)
        value.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        return value

    return loss, optimizer, step


def gpt_torch(folder: Path, mode: str, dtype: str, shape: str) -> float:
    """Tokens a second; `mode` is "eager" or "compiled"."""
    import torch

    *_, context, vocabulary, batch = map(int, shape.split(","))
    step, device = _gpt(mode, dtype, shape)[2], "cuda" if torch.cuda.is_available() else "cpu"

    def work() -> None:
        windows = torch.randint(vocabulary, (5, batch, context + 1), device=device)
        [step(window) for window in windows][-1].item()

    return rate(work, 5 * batch * context, seconds=5)


def nanogpt_torch(folder: Path, mode: str, text: str) -> float:
    """The loss over the held-out tenth, after the 2,000 steps of nanoGPT's example for CPUs."""
    import torch

    torch.manual_seed(0)
    loss, optimizer, step = _gpt(mode, "float32", "4,4,128,64,65,12")
    tokens = torch.tensor(np.unique(list(Path(text).read_text()), return_inverse=True)[1])
    train, heldout = tokens[: int(0.9 * len(tokens))], tokens[int(0.9 * len(tokens)) :]
    for done in range(2000):
        cosine = 0.55 + 0.45 * np.cos(np.pi * (done - 100) / 1900)
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * float((done + 1) / 101 if done < 100 else cosine)
        step(train[torch.randint(len(train) - 64, (12, 1)) + torch.arange(65)])
    with torch.no_grad():
        parts = heldout.unfold(0, 65, 64).split(64)
        return float(sum(loss(part) * len(part) for part in parts) / sum(map(len, parts)))


def _pretrained(model: str, dtype: str) -> Any:
    import torch
    import transformers

    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
    return loaded.to("cuda" if torch.cuda.is_available() else "cpu")


def lora_peft(folder: Path, model: str, dtype: str, batch: str, context: str) -> float:
    import peft
    import torch

    layers = ["q_proj", "k_proj", "v_proj", "o_proj"]
    adapted = peft.get_peft_model(
        _pretrained(model, dtype), peft.LoraConfig(r=8, lora_alpha=16, target_modules=layers)
    )
    optimizer = torch.optim.AdamW(
        [p for p in adapted.train().parameters() if p.requires_grad], fused=True
    )

    def work() -> None:
        tokens = torch.randint(256, (int(batch), int(context)), device=adapted.device)
        loss = adapted(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return rate(work, int(batch) * int(context), seconds=10)


def generate_transformers(folder: Path, model: str, tokens: str) -> float:
    """Tokens a second from the third on, as for ours, so that neither pays for the prompt."""
    import torch

    loaded, count = _pretrained(model, "float32"), int(tokens)
    prompt = torch.arange(100, 108, device=loaded.device)[None]
    times = []
    clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    loaded.generate(prompt, max_new_tokens=4)
    with torch.inference_mode():
        loaded.generate(prompt, **lengths, do_sample=False, streamer=clock)
    return (len(times) - 4) / (times[-1] - times[3])


def batch_transformers(folder: Path, model: str, tokens: str, cache: str) -> float:
    """Tokens a second for the prompts of prompts.json, with their cost, once it is warm."""
    import torch

    loaded = _pretrained(model, "float32")
    prompts = json.loads((folder / "prompts.json").read_text())
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(p)) + p for p in prompts], device=loaded.device)
    settings = {"min_new_tokens": int(tokens), "max_new_tokens": int(tokens), "do_sample": False}
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        with torch.inference_mode():
            loaded.generate(ids, attention_mask=ids > 0, cache_implementation=cache, **settings)
        seconds.append(time.perf_counter() - began)
    return len(prompts) * int(tokens) / min(seconds)
