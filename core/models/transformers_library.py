"""What `kind = "transformers"` asks of that library. It is imported only when this is used."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import jax.numpy as jnp
import numpy as np

from trainer.config.errors import RecipeError, suggestion
from trainer.core.host import files, hub, notices
from trainer.core.protocols.model import Arguments, HostWeights
from trainer.core.protocols.spec import Json

IMAGES = "AutoModelForImageClassification"
TEXTS = "AutoModelForSequenceClassification"
CAUSAL = "AutoModelForCausalLM"
_KEY = "model.pretrained"
_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def _import(name: str = "transformers") -> Any:
    return notices.import_extra(name, 'model.kind = "transformers"', "trainer[torch]")


@contextmanager
def quiet() -> Iterator[None]:
    """Its progress bars and load reports would repeat what the run says."""
    logging = _import().utils.logging
    level = logging.get_verbosity()
    has_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def read_architecture(source: str) -> str:
    """Its config.json, with the number of its labels in place of their names."""
    fields = hub.read_settings(hub.fetch(source, "config.json", _KEY), _KEY)
    if fields.get("quantization_config"):
        raise RecipeError(f"{_KEY}: its weights are quantized. Name the model they were made from.")
    labels = {"num_labels": len(fields["id2label"])} if fields.get("id2label") else {}
    dropped = ("id2label", "label2id", "problem_type")
    return json.dumps({name: v for name, v in fields.items() if name not in dropped} | labels)


def configuration_of(arguments: Arguments) -> Any:
    keys = ("architecture", "config", "pretrained", "trust_remote_code")
    return configuration(*(arguments.get(key) for key in keys))


def configuration(architecture: Any, changes: Any, pretrained: Any, trusts: Any) -> Any:
    transformers = _import()
    fields = json.loads(architecture)
    kind = fields.get("model_type")
    if kind in transformers.CONFIG_MAPPING:
        with quiet():
            settings = transformers.CONFIG_MAPPING[kind].from_dict(fields)
    elif code := fields.get("auto_map", {}).get("AutoConfig"):
        if not trusts:
            raise RecipeError(
                f"{_KEY}: {pretrained} brings Python code of its own. Read that, and set "
                "model.trust_remote_code = true to run it."
            )
        modules = import_module("transformers.dynamic_module_utils")
        settings = modules.get_class_from_dynamic_module(code, pretrained).from_dict(fields)
        settings.name_or_path = pretrained
    else:
        raise RecipeError(
            f"{_KEY}: transformers {transformers.__version__} knows no model of type {kind!r}."
        )
    for name, value in (changes or {}).items():
        if not hasattr(settings, name):
            raise RecipeError(
                f"model.config.{name}: {kind} has no such field. "
                f"{suggestion(name, settings.to_dict())}"
            )
        setattr(settings, name, value)
    return settings


def usual_head(settings: Any) -> str:
    """A model that was trained to fill in masked words is an encoder, whatever else it can do."""
    transformers = _import()

    def has(head: str) -> bool:
        is_own = head in getattr(settings, "auto_map", {})
        return is_own or type(settings) in getattr(transformers, head)._model_mapping

    if has(IMAGES):
        return IMAGES
    is_encoder = has("AutoModelForMaskedLM") or getattr(settings, "is_encoder_decoder", False)
    if has(CAUSAL) and (not is_encoder or getattr(settings, "is_decoder", False)):
        return CAUSAL
    if has(TEXTS):
        return TEXTS
    raise RecipeError(
        f"{_KEY}: {settings.model_type} neither classifies pictures or text nor writes text. For "
        "another use, name a function that makes its PyTorch module as model.kind."
    )


def unallocated(head: str, settings: Any, dtype: str, trusts: bool) -> Any:
    torch = _import("torch")
    with torch.device("meta"), quiet():
        return getattr(_import(), head).from_config(
            settings, dtype=getattr(torch, dtype), trust_remote_code=trusts
        )


def body_name(head: str, settings: Any) -> str:
    has_code = type(settings) not in getattr(_import(), head)._model_mapping
    return unallocated(head, settings, "float32", has_code).base_model_prefix


def pretrained_weights(arguments: Arguments) -> HostWeights:
    """All that its files hold, and the buffers that the library computes."""
    torch = _import("torch")
    settings = configuration_of(arguments)
    try:
        with quiet():
            module, report = getattr(_import(), usual_head(settings)).from_pretrained(
                arguments["pretrained"],
                config=settings,
                revision=arguments.get("revision") or "main",
                trust_remote_code=bool(arguments.get("trust_remote_code")),
                dtype=getattr(torch, arguments.get("param_dtype", "float32")),
                output_loading_info=True,
            )
    except Exception as error:
        raise RecipeError(f"{_KEY}: its weights cannot be loaded: {files.reason(error)}") from None
    tensors = dict(module.named_parameters()) | dict(module.named_buffers(remove_duplicate=False))
    return {
        name.replace(".", "/"): _as_numpy(tensor.detach())
        for name, tensor in tensors.items()
        if name not in report["missing_keys"]
    }


def _as_numpy(tensor: Any) -> np.ndarray:
    torch = _import("torch")
    is_short = tensor.dtype == torch.bfloat16
    return tensor.view(torch.int16).numpy().view(jnp.bfloat16) if is_short else tensor.numpy()


def holding(weights: HostWeights, head: str, settings: Any, arguments: Arguments) -> Any:
    """The module with these weights, tied as they were."""
    torch = _import("torch")
    dtype = arguments.get("param_dtype", "float32")
    module = unallocated(head, settings, dtype, bool(arguments.get("trust_remote_code")))
    tensors = module.state_dict(keep_vars=True)
    found = {}
    for name, tensor in tensors.items():
        if (array := weights.get(name.replace(".", "/"))) is not None:
            array = np.array(array, np.float32 if tensor.is_floating_point() else None)
            found[tensor] = torch.from_numpy(array).to(tensor.dtype)
    module.load_state_dict({name: found[tensor] for name, tensor in tensors.items()}, assign=True)
    module.tie_weights()
    return module


def rescale_output(module: Any, center: float, scale: float) -> None:
    """Have its last layer give a standardized label in the label's own units."""
    torch = _import("torch")
    last = [layer for layer in module.modules() if isinstance(layer, torch.nn.Linear)][-1]
    if last.bias is None:
        raise RecipeError(
            "--format transformers: this model's head has no bias, so it cannot give the label in "
            "its own units. Use --format safetensors."
        )
    last.weight.data *= scale
    last.bias.data = last.bias.data * scale + center


def read_processor(source: str) -> dict[str, Json]:
    """The keys of [model] and [data] that do what its image processor does."""
    path = hub.find(source, "preprocessor_config.json", _KEY, matters=True)
    if path is None:
        notices.warn(f"{_KEY}: it has no image processor, so pixels go in from 0 to 1.")
        return {}
    with quiet():
        processor = _import().AutoImageProcessor.from_pretrained(path.parent)
    fields = json.loads(processor.to_json_string())
    wishes: dict[str, Json] = {"data.resample": _RESAMPLING.get(fields.get("resample"), "bilinear")}
    if fields.get("do_normalize"):
        wishes["model.mean"] = np.ravel(fields["image_mean"]).tolist()
        wishes["model.std"] = np.ravel(fields["image_std"]).tolist()
    return wishes | _resizing(fields)


def _resizing(fields: Mapping[str, Json]) -> dict[str, Json]:
    size = fields.get("size") or {}
    edge = size.get("shortest_edge")
    if fields.get("do_center_crop") and (crop := fields.get("crop_size")):
        kept = max(crop["height"], crop["width"]) / (edge or size["height"])
        return {"data.size": [crop["height"], crop["width"]], "data.crop": min(kept, 1.0)}
    if edge is None:
        return {"data.size": [size["height"], size["width"]], "data.stretch": True} if size else {}
    if edge >= 384 and "crop_pct" in fields:  # ConvNeXt's rule.
        return {"data.size": [edge, edge], "data.stretch": True}
    return {"data.size": [edge, edge], "data.crop": fields.get("crop_pct", 1.0)}
