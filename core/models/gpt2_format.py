"""Between the `gpt` model and the GPT-2 folders that `transformers` reads and writes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer.config.errors import RecipeError

_KEYS = {
    "layers": "n_layer",
    "heads": "n_head",
    "width": "n_embd",
    "context": "n_positions",
    "vocabulary": "vocab_size",
    "norm_epsilon": "layer_norm_epsilon",
}
FORM = (*_KEYS, "bias", "gelu")
_GELUS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu": "exact"}
# Settings that the model has no switch for, with the one value that it implements.
_FIXED = {
    "model_type": "gpt2",
    "tie_word_embeddings": True,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}
_BLOCK = {
    "attention_norm": "ln_1",
    "attention/qkv": "attn.c_attn",
    "attention/output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp/up": "mlp.c_fc",
    "mlp/down": "mlp.c_proj",
}


def arguments_from(config: Mapping[str, Any]) -> dict[str, Any]:
    """The model's keys from a config.json."""
    config = {"layer_norm_epsilon": 1e-5, "activation_function": "gelu_new", **config}
    unlike = [key for key, value in _FIXED.items() if config.get(key, value) != value]
    unlike += [key for key in _KEYS.values() if key not in config]
    if config["activation_function"] not in _GELUS:
        unlike.append("activation_function")
    if config.get("n_inner") not in (None, 4 * config.get("n_embd", 0)):
        unlike.append("n_inner")
    if unlike:
        raise RecipeError(
            f"model.pretrained: this is not a plain GPT-2 model: its {unlike[0]} is "
            f"{config.get(unlike[0])!r}."
        )
    arguments = {ours: config[theirs] for ours, theirs in _KEYS.items()}
    return arguments | {"bias": True, "gelu": _GELUS[config["activation_function"]]}


def config_from(arguments: Mapping[str, Any], end_token: int | None) -> dict[str, Any]:
    """A config.json from the model's keys."""
    return {
        "architectures": ["GPT2LMHeadModel"],
        **_FIXED,
        **{theirs: arguments[ours] for ours, theirs in _KEYS.items()},
        "activation_function": "gelu" if arguments["gelu"] == "exact" else "gelu_new",
        "embd_pdrop": arguments["dropout"],
        "resid_pdrop": arguments["dropout"],
        "attn_pdrop": 0.0,
        "bos_token_id": end_token,
        "eos_token_id": end_token,
    }


def weights_from(theirs: Mapping[str, np.ndarray], layers: int) -> dict[str, np.ndarray]:
    theirs = {name.removeprefix("transformer."): array for name, array in theirs.items()}
    if lacking := [name for name in _names(layers).values() if name not in theirs]:
        raise RecipeError(f"model.pretrained: its weights lack {lacking[0]}.")
    return {ours: theirs[name] for ours, name in _names(layers).items()}


def weights_to(ours: Mapping[str, np.ndarray], layers: int) -> dict[str, np.ndarray]:
    """The weights under their names there. A model without biases gets biases of zero."""
    result: dict[str, np.ndarray] = {}
    for name, theirs in _names(layers).items():
        if name in ours:
            result[f"transformer.{theirs}"] = ours[name]
        else:
            weight = result[f"transformer.{theirs.removesuffix('bias')}weight"]
            result[f"transformer.{theirs}"] = np.zeros(weight.shape[-1], weight.dtype)
    return result


def _names(layers: int) -> dict[str, str]:
    names = {
        "token_embedding/embedding": "wte.weight",
        "position_embedding/embedding": "wpe.weight",
    }
    parts = {f"blocks/{i}/{a}": f"h.{i}.{b}" for i in range(layers) for a, b in _BLOCK.items()}
    for ours, theirs in (parts | {"norm": "ln_f"}).items():
        names[f"{ours}/{'scale' if ours.endswith('norm') else 'kernel'}"] = f"{theirs}.weight"
        names[f"{ours}/bias"] = f"{theirs}.bias"
    return names
