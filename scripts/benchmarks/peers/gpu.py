"""The peers of scripts/check_gpu.py. Each gives examples a second, or tokens when it generates."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from language import gpt_torch
from rows import rows_torch
from timing import rate
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

DEVICE = "cpu" if os.environ["JAX_PLATFORMS"] == "cpu" else "cuda"
torch.zeros(1, device=DEVICE)  # A PyTorch that cannot use the GPU must fail, and not lose.
torch.set_float32_matmul_precision("high")
torch.backends.cudnn.benchmark = True
_ATTENTION = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


def _compiled(function: Any) -> Any:
    return torch.compile(function, disable=DEVICE == "cpu")


def _training(model: nn.Module, loss: Callable[[], Any], batch: int, clips: bool = False) -> float:
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)

    def five_steps() -> None:
        for _ in range(5):
            with torch.autocast(DEVICE, torch.bfloat16):
                value = loss()
            value.backward()
            if clips:
                nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        assert value.isfinite()

    with sdpa_kernel(_ATTENTION, set_priority=True):
        return rate(five_steps, 5 * batch)


def gpt2(folder: Path, shape: str) -> float:
    with sdpa_kernel(_ATTENTION, set_priority=True):
        tokens = gpt_torch(folder, "eager" if DEVICE == "cpu" else "compiled", "bfloat16", shape)
    return tokens / int(shape.split(",")[3])


def rows(folder: Path, count: str) -> float:
    return 1024 * rows_torch(folder, count)


def _llama(shape: str) -> Any:
    """From the keys of our [model], as JSON."""
    import transformers

    ours = json.loads(shape)
    config = transformers.LlamaConfig(
        num_hidden_layers=ours["layers"],
        num_attention_heads=ours["heads"],
        num_key_value_heads=ours["kv_heads"],
        hidden_size=ours["width"],
        intermediate_size=ours["mlp_width"],
        vocab_size=ours["vocabulary"],
        tie_word_embeddings=ours["tied"],
    )
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def lora(folder: Path, shape: str, batch: str, context: str) -> float:
    """Each block is compiled, and so is the output layer with the loss."""
    import peft

    model = _llama(shape)
    peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    for block in model.model.layers:
        block.forward = _compiled(block.forward)
    tokens = torch.randint(model.config.vocab_size, (int(batch), int(context) + 1), device=DEVICE)

    @_compiled
    def scored(features: torch.Tensor) -> torch.Tensor:
        logits = model.lm_head(features).flatten(0, 1)
        return nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())

    def loss() -> torch.Tensor:
        return scored(model.model(tokens[:, :-1], use_cache=False).last_hidden_state)

    return _training(model, loss, int(batch), clips=True)


def decode(folder: Path, shape: str, batch: str, length: str) -> float:
    """The better of its two caches. On a GPU, it compiles its step for the static one."""
    model = _llama(shape).eval()
    prompts = torch.randint(model.config.vocab_size, (int(batch), int(length)), device=DEVICE)
    settings = dict.fromkeys(("min_new_tokens", "max_new_tokens"), int(length))
    settings |= {"do_sample": False, "attention_mask": torch.ones_like(prompts)}
    works = [
        lambda cache=cache: model.generate(prompts, cache_implementation=cache, **settings).cpu()
        for cache in ("dynamic", "static")
    ]
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would make a plan for each new length.
    works[1]()
    return max(rate(work, prompts.numel()) for work in works)


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.change = nn.Sequential(
            _convolution(inputs, outputs, 3, stride), nn.ReLU(), _convolution(outputs, outputs)
        )
        self.shortcut = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.change(x) + self.shortcut(x)).relu()


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


def _classifying(model: nn.Module, logits: Callable[..., Any], batch: int, side: int) -> float:
    model.to(DEVICE, memory_format=torch.channels_last)
    images = torch.randint(256, (batch, side, side, 3), dtype=torch.uint8, device=DEVICE)
    labels = torch.arange(batch, device=DEVICE) % 2

    @_compiled
    def loss() -> torch.Tensor:
        return nn.functional.cross_entropy(logits(images.permute(0, 3, 1, 2) / 255), labels)

    return _training(model, loss, batch)


def resnet(folder: Path, channels: str, batch: str) -> float:
    widths = json.loads(channels)
    model = nn.Sequential(_convolution(3, widths[0]), nn.ReLU())
    for inputs, outputs in zip([widths[0], *widths], widths, strict=False):
        model.extend([_Residual(inputs, outputs), _Residual(outputs, outputs)])
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 2)])
    return _classifying(model, model, int(batch), 32)


def write_vit(folder: Path, changes: str) -> None:
    """ViT-B with random weights, for both sides to load."""
    import transformers

    config = transformers.ViTConfig(**json.loads(changes))
    transformers.ViTForImageClassification(config).save_pretrained(folder / "vit")
    transformers.ViTImageProcessor().save_pretrained(folder / "vit")


def vit(folder: Path, batch: str) -> float:
    import transformers

    model = transformers.ViTForImageClassification.from_pretrained(folder / "vit")
    return _classifying(model, lambda images: model(images).logits, int(batch), 224)
