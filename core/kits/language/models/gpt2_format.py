"""Between the `gpt` model and the GPT-2 folders that `transformers` reads and writes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer.config.errors import RecipeError
from trainer.core.engine.host import hub
from trainer.core.engine.protocols.model import Arguments, HostWeights
from trainer.core.kits.language.models.decoder import agreed, has_own_head

_KEYS = {
    "layers": "n_layer",
    "heads": "n_head",
    "width": "n_embd",
    "context": "n_positions",
    "vocabulary": "vocab_size",
    "norm_epsilon": "layer_norm_epsilon",
}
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


def pretrained_form(arguments: Arguments) -> dict[str, Any]:
    """The keys that `pretrained` decides. A run's recipe has them, and so needs no network."""
    if not (source := hub.source_of(arguments)) or _is_settled(arguments):
        return {}
    config = hub.read_settings(
        hub.fetch(source, "config.json", "model.pretrained"), "model.pretrained"
    )
    return agreed(_form_of(config), arguments)


def pinned_arguments(arguments: Arguments) -> Arguments:
    if not (source := hub.source_of(arguments)) or _is_settled(arguments):
        return {}
    return {"revision": hub.commit_of(source, "model.pretrained")}


def _is_settled(arguments: Arguments) -> bool:
    return {*_KEYS, "bias", "gelu"} <= set(arguments)


def _form_of(config: Mapping[str, Any]) -> dict[str, Any]:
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


def pretrained_weights(arguments: Arguments) -> HostWeights | None:
    if not (source := hub.source_of(arguments)):
        return None
    stored = hub.open_weights(source, "model.pretrained")
    if has_own_head(stored, "wte.weight"):
        raise RecipeError(
            "model.pretrained: its output layer differs from its embedding, and gpt ties the two."
        )
    theirs = {name.removeprefix("transformer."): array for name, array in stored.items()}
    names = _names(int(arguments["layers"]))
    if lacking := [name for name in names.values() if name not in theirs]:
        raise RecipeError(f"model.pretrained: its weights lack {lacking[0]}.")
    return {ours: theirs[name] for ours, name in names.items()}


def to_transformers(
    arguments: Arguments, weights: HostWeights, end_token: int | None
) -> tuple[dict[str, Any], HostWeights]:
    """A model without biases gets biases of zero."""
    config = {
        "architectures": ["GPT2LMHeadModel"],
        **_FIXED,
        **{theirs: arguments.get(ours) for ours, theirs in _KEYS.items()},
        "vocab_size": len(weights["token_embedding/embedding"]),
        "n_positions": len(weights["position_embedding/embedding"]),
        "activation_function": "gelu" if arguments["gelu"] == "exact" else "gelu_new",
        **dict.fromkeys(("embd_pdrop", "resid_pdrop"), arguments["dropout"]),
        "attn_pdrop": 0.0,
        **dict.fromkeys(("bos_token_id", "eos_token_id"), end_token),
    }
    result: HostWeights = {}
    for name, theirs in _names(int(arguments["layers"])).items():
        if name in weights:
            result[f"transformer.{theirs}"] = weights[name]
        else:
            weight = result[f"transformer.{theirs.removesuffix('bias')}weight"]
            result[f"transformer.{theirs}"] = np.zeros(weight.shape[-1], weight.dtype)
    return config, result


def transformers_layers(arguments: Arguments) -> tuple[dict[str, str], bool]:
    kernels = {a: b for a, b in _names(int(arguments["layers"])).items() if a.endswith("/kernel")}
    return {
        a.removesuffix("/kernel"): f"transformer.{b.removesuffix('.weight')}"
        for a, b in kernels.items()
    }, True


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
