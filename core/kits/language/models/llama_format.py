"""Between the `llama` model and the folders that `transformers` reads and writes."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer.config.errors import RecipeError, listing
from trainer.core.engine.host import hub, notices
from trainer.core.engine.protocols.model import Arguments, HostWeights
from trainer.core.kits.language.models.decoder import agreed, has_own_head

_KEY = "model.pretrained"
# Each family's class in transformers, and the keys of ours that it has a switch for.
_FAMILIES = {
    "llama": ("LlamaForCausalLM", ("attention_bias", "mlp_bias")),
    "mistral": ("MistralForCausalLM", ("window",)),
    "qwen2": ("Qwen2ForCausalLM", ("window",)),
    "qwen3": ("Qwen3ForCausalLM", ("attention_bias", "window")),
}
_SIZES = {
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "context": "max_position_embeddings",
    "vocabulary": "vocab_size",
}
# Settings that the model has no switch for, with the one value that it implements.
_FIXED = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "use_mrope": False,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
}
_READ = (
    *("model_type", "num_key_value_heads", "head_dim", "tie_word_embeddings", "rms_norm_eps"),
    *("attention_bias", "mlp_bias", "rope_theta", "rope_scaling", "rope_parameters"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
)
# `transformers` passes over fields that it does not know. Those with such words in their names may
# have been meant for other code, which computes something else.
_COMPUTING = re.compile(
    "rope|rotary|attn|attention|softcap|scal|multiplier|expert|moe|quantiz|norm|activation|window"
    "|bias|clip|alibi|residual|layer|auto_map"
)
_INERT = ("_attn_implementation_autoset", "output_attentions", "attention_dropout")
_SCALINGS = {
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}
_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention/query": "self_attn.q_proj",
    "attention/key": "self_attn.k_proj",
    "attention/value": "self_attn.v_proj",
    "attention/output": "self_attn.o_proj",
    "attention/query_norm": "self_attn.q_norm",
    "attention/key_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "mlp/gate": "mlp.gate_proj",
    "mlp/up": "mlp.up_proj",
    "mlp/down": "mlp.down_proj",
}


def check_family(family: str, **switches: Any) -> None:
    for key in (
        key for key, value in switches.items() if value and key not in _FAMILIES[family][1]
    ):
        others = [name for name, (_, keys) in _FAMILIES.items() if key in keys]
        raise RecipeError(f"model.{key}: the family {family!r} has none, unlike {listing(others)}.")


def check_scaling(scaling: Mapping[str, Any], key: str = "model.rope_scaling") -> None:
    if (wanted := _SCALINGS.get(scaling.get("rope_type", ""))) is None:
        raise RecipeError(
            f"{key}: the rope_type {scaling.get('rope_type')!r} is not implemented; "
            f"{listing(_SCALINGS)} are."
        )
    if odd := sorted(set(scaling) ^ {"rope_type", *wanted}):
        raise RecipeError(
            f"{key}: its rope_type takes just {listing(sorted(wanted))}. Look at {odd[0]}."
        )


def pretrained_form(arguments: Arguments) -> dict[str, Any]:
    """The keys that `pretrained` decides. A run's recipe has them, and so needs no network."""
    if not (source := hub.source_of(arguments)) or _is_settled(arguments):
        return {}
    config = hub.read_settings(hub.fetch(source, "config.json", _KEY), _KEY)
    ignored = arguments.get("ignore_config") or ()
    form = _form_of({name: value for name, value in config.items() if name not in ignored})
    if form["tied"] and "tied" in arguments:
        form["tied"] = arguments["tied"]
    elif form["tied"] and any(
        hub.is_here(source, f"model.safetensors{e}") for e in ("", ".index.json")
    ):
        form["tied"] = not has_own_head(hub.open_weights(source, _KEY), "embed_tokens.weight")
    return agreed(form, arguments)


def pinned_arguments(arguments: Arguments) -> Arguments:
    source = hub.source_of(arguments)
    return (
        {"revision": hub.commit_of(source, _KEY)} if source and not _is_settled(arguments) else {}
    )


def _is_settled(arguments: Arguments) -> bool:
    return {*_SIZES, "family", "kv_heads", "head_size"} <= set(arguments)


def _form_of(config: Mapping[str, Any]) -> dict[str, Any]:
    if (family := config.get("model_type")) not in _FAMILIES:
        advice = ' Use model.kind = "gpt".' if family == "gpt2" else ""
        raise RecipeError(
            f"{_KEY}: its model_type is {family!r}, not one of {listing(_FAMILIES)}.{advice}"
        )
    known = {*_SIZES.values(), *_READ, *_INERT}
    unmet = {
        name: value
        for name, value in config.items()
        if name not in known
        and (
            value not in (None, _FIXED[name])
            if name in _FIXED
            else value and _COMPUTING.search(name)
        )
    }
    if unmet:
        found = listing(f"{name} = {value!r:.80}" for name, value in unmet.items())
        raise RecipeError(
            f"{_KEY}: its config has {found}, which is not implemented. If that makes no "
            f"difference to you, set model.ignore_config = {json.dumps(list(unmet))}."
        )
    if lacking := [name for name in _SIZES.values() if not isinstance(config.get(name), int)]:
        raise RecipeError(f"{_KEY}: its config lacks {lacking[0]}.")
    form: dict[str, Any] = {"family": family} | {a: config[b] for a, b in _SIZES.items()}
    usual_size = 128 if family == "qwen3" else form["width"] // form["heads"]
    form |= {
        "kv_heads": config.get("num_key_value_heads") or form["heads"],
        "head_size": config.get("head_dim") or usual_size,
        "tied": bool(config.get("tie_word_embeddings")),
        "norm_epsilon": config.get("rms_norm_eps", 1e-6),
        **{key: bool(config.get(key)) for key in _FAMILIES[family][1] if key != "window"},
        **_rope_of(config),
    }
    return form | ({"window": window} if (window := _window_of(config)) else {})


def _rope_of(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = {**(config.get("rope_scaling") or {}), **(config.get("rope_parameters") or {})}
    theta = float(rope.pop("rope_theta", None) or config.get("rope_theta") or 10000)
    older = rope.pop("type", "default")
    if rope.setdefault("rope_type", older) == "default" and len(rope) == 1:
        return {"rope_theta": theta}
    check_scaling(rope, f"{_KEY}: its rope_scaling")
    return {"rope_theta": theta, "rope_scaling": rope}


def _window_of(config: Mapping[str, Any]) -> int | None:
    family = config["model_type"]
    window = config.get("sliding_window", 4096)
    if family == "mistral":
        return window
    if family == "llama" or not (config.get("use_sliding_window") and window):
        return None
    layers = range(config["num_hidden_layers"])
    first = config.get("max_window_layers", 28)
    slides = {kind != "full_attention" for kind in config.get("layer_types") or ()}
    if len(slides := slides or {layer >= first for layer in layers}) > 1:
        raise RecipeError(
            f"{_KEY}: its layer_types or max_window_layers give only some layers a sliding window, "
            "which is not implemented."
        )
    return window if slides.pop() else None


def pretrained_weights(arguments: Arguments) -> HostWeights | None:
    if not (source := hub.source_of(arguments)):
        return None
    stored = hub.open_weights(source, _KEY)
    if arguments["tied"] and has_own_head(stored, "embed_tokens.weight"):
        raise RecipeError(
            f"{_KEY}: its output layer differs from its embedding, though its config ties the two. "
            "Set model.tied = false."
        )
    names = _names(arguments)
    if "embed_tokens.weight" in stored:  # It was saved without its output layer.
        stored = {f"model.{name}": tensor for name, tensor in stored.items()}
    if lacking := [name for name in names.values() if name not in stored]:
        raise RecipeError(f"{_KEY}: its weights lack {lacking[0]}.")
    spare = {name for name in stored if not name.endswith(("inv_freq", "lm_head.weight"))}
    if spare := spare - set(names.values()):
        raise RecipeError(
            f"{_KEY}: its weights have {min(spare)}, for which the model has no place."
        )
    return {a: stored[b].T if a.endswith("/kernel") else stored[b] for a, b in names.items()}


def to_transformers(
    arguments: Arguments, weights: HostWeights, end_token: int | None
) -> tuple[dict[str, Any], HostWeights]:
    family = arguments["family"]
    vocabulary, width = weights["token_embedding/embedding"].shape
    size = weights["blocks/0/attention/query/kernel"].shape[1] // arguments["heads"]
    scaling = arguments.get("rope_scaling")
    window = arguments.get("window")
    config = {
        "architectures": [_FAMILIES[family][0]],
        "model_type": family,
        **{theirs: arguments.get(ours) for ours, theirs in _SIZES.items()},
        "hidden_size": width,
        "vocab_size": vocabulary,
        "intermediate_size": weights["blocks/0/mlp/up/kernel"].shape[1],
        "num_key_value_heads": arguments.get("kv_heads", arguments["heads"]),
        "head_dim": size,
        "hidden_act": "silu",
        "tie_word_embeddings": arguments["tied"],
        "rms_norm_eps": arguments["norm_epsilon"],
        **{key: arguments[key] for key in _FAMILIES[family][1] if key != "window"},
        # transformers 4 reads the first two, and 5 the third.
        "rope_theta": arguments["rope_theta"],
        "rope_scaling": scaling,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": arguments["rope_theta"],
            **(scaling or {}),
        },
        "bos_token_id": None,
        "eos_token_id": end_token,
    }
    if family != "llama":
        config["sliding_window"] = window
    if family.startswith("qwen"):
        config |= {"use_sliding_window": bool(window), "max_window_layers": 0}
    names = _names(arguments).items()
    return config, {b: weights[a].T if a.endswith("/kernel") else weights[a] for a, b in names}


def keeping_its_tokenizer(
    config: dict[str, Any], weights: HostWeights, tokenizer: str | None
) -> tuple[dict[str, Any], HostWeights]:
    """An export that `transformers` loads with this tokenizer.json.

    It gives every "qwen2" model Qwen's own way of splitting text. One that has another is therefore
    written as the Llama that computes the same, whose output layers have biases of zero.
    """
    if config.get("model_type") != "qwen2" or not tokenizer:
        return config, weights
    parts = json.loads(tokenizer)
    if "NFC" in str(parts.get("normalizer")) and "(?i:'s|" in json.dumps(
        parts.get("pre_tokenizer")
    ):
        return config, weights
    if config.get("use_sliding_window"):
        raise RecipeError(
            "data.tokenizer: transformers would split this qwen2 model's text in Qwen's way, and "
            "its model.window rules out writing it as a Llama. Use --format safetensors."
        )
    notices.say("This qwen2 model is written as a Llama, so that it keeps its own tokenizer.")
    outputs = {name: array for name, array in weights.items() if name.endswith("o_proj.weight")}
    zeros = {n.replace(".weight", ".bias"): np.zeros(len(a), a.dtype) for n, a in outputs.items()}
    llama = {
        "model_type": "llama",
        "architectures": [_FAMILIES["llama"][0]],
        "attention_bias": True,
    }
    return {
        key: value for key, value in config.items() if "window" not in key
    } | llama, weights | zeros


def transformers_layers(arguments: Arguments) -> tuple[dict[str, str], bool]:
    kernels = {a: b for a, b in _names(arguments).items() if a.endswith("/kernel")}
    return {a.removesuffix("/kernel"): b.removesuffix(".weight") for a, b in kernels.items()}, False


def _names(arguments: Arguments) -> dict[str, str]:
    family = arguments["family"]
    names = {
        "token_embedding/embedding": "model.embed_tokens.weight",
        "norm/scale": "model.norm.weight",
    }
    names |= {} if arguments["tied"] else {"head/kernel": "lm_head.weight"}
    for layer in range(int(arguments["layers"])):
        for part, theirs in _BLOCK.items():
            ours = f"blocks/{layer}/{part}"
            theirs = f"model.layers.{layer}.{theirs}"
            if not part.endswith("norm"):
                names[f"{ours}/kernel"] = f"{theirs}.weight"
                is_input = part in ("attention/query", "attention/key", "attention/value")
                if arguments[f"{part.partition('/')[0]}_bias"] or (family == "qwen2" and is_input):
                    names[f"{ours}/bias"] = f"{theirs}.bias"
            elif "/" not in part or family == "qwen3":
                names[f"{ours}/scale"] = f"{theirs}.weight"
    return names
