"""What `kind = "transformers"` asks of that library. It is imported only when this is used."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from trainer.config.errors import RecipeError, suggestion
from trainer.core.engine.host import files, hub, notices
from trainer.core.engine.protocols.model import Arguments, HostWeights
from trainer.core.engine.protocols.spec import Json

IMAGES = "AutoModelForImageClassification"
TEXTS = "AutoModelForSequenceClassification"
CAUSAL = "AutoModelForCausalLM"
_KEY = "model.pretrained"
_COMMITS = "code_commits"  # Our own field of a stored architecture.
_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def _import(name: str = "transformers") -> Any:
    os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"  # Its checks look at tensors' values.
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


def read_architecture(source: str, trusts: bool) -> str:
    """Its config.json, with the number of its labels in place of their names.

    Code that it takes from other repositories is pinned to their present commits.
    """
    fields = hub.read_settings(hub.fetch(source, "config.json", _KEY), _KEY)
    if fields.get("quantization_config"):
        raise RecipeError(f"{_KEY}: its weights are quantized. Name the model they were made from.")
    if fields.get("id2label"):
        fields["num_labels"] = len(fields["id2label"])
    for reference in fields.get("auto_map", {}).values() if trusts else ():
        if isinstance(reference, str) and "--" in reference:
            repository, _, name = reference.partition("--")
            file = hub.fetch(repository, f"{name.partition('.')[0]}.py", _KEY)
            fields.setdefault(_COMMITS, {})[repository] = file.parent.name
    dropped = ("id2label", "label2id", "problem_type")
    return json.dumps({name: value for name, value in fields.items() if name not in dropped})


def _code_of(name: str, arguments: Arguments) -> tuple[str, str, str | None] | None:
    """The class that the model brings for an Auto class: its name, repository and revision."""
    fields = json.loads(arguments["architecture"])
    reference = fields.get("auto_map", {}).get(name)
    if not (isinstance(reference, str) and arguments.get("trust_remote_code")):
        return None
    repository, _, own = reference.rpartition("--")
    if repository:
        return own, repository, fields.get(_COMMITS, {}).get(repository)
    return own, arguments["pretrained"], arguments.get("revision")


def _own_class(auto: str, arguments: Arguments) -> Any:
    """A model's own code runs only from here: by consent, and at the commit that the run pinned."""
    if not (code := _code_of(auto, arguments)):
        return None
    name, repository, revision = code
    modules = _import("transformers.dynamic_module_utils")
    return modules.get_class_from_dynamic_module(name, repository, revision=revision)


def _untrusted(arguments: Arguments) -> RecipeError:
    return RecipeError(
        f"{_KEY}: {arguments['pretrained']} brings Python code of its own. Read that, and set "
        "model.trust_remote_code = true to run it."
    )


def code_files(arguments: Arguments) -> dict[str, Path]:
    """The Python files that the model brings, by name."""
    modules = _import("transformers.dynamic_module_utils")
    names = json.loads(arguments["architecture"]).get("auto_map", {})
    found = {}
    for name, repository, revision in filter(None, (_code_of(n, arguments) for n in names)):
        source = f"{repository}@{revision}" if revision else repository
        wanted = [name.partition(".")[0]]
        for module in wanted:
            file = found[f"{module}.py"] = hub.fetch(source, f"{module}.py", _KEY)
            wanted += set(modules.get_relative_imports(file)) - set(wanted)
    return found


def configuration(arguments: Arguments) -> Any:
    transformers = _import()
    fields = json.loads(arguments["architecture"])
    fields.pop(_COMMITS, None)
    kind = fields.get("model_type")
    if own := _own_class("AutoConfig", arguments):
        config_class = own
    elif kind in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[kind]
    elif "AutoConfig" in fields.get("auto_map", {}):
        raise _untrusted(arguments)
    else:
        raise RecipeError(
            f"{_KEY}: transformers {transformers.__version__} knows no model of type {kind!r}."
        )
    with quiet():
        settings = config_class.from_dict(fields)
    for name, value in (arguments.get("config") or {}).items():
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
        f"{_KEY}: {settings.model_type} neither classifies images or text nor writes text. For "
        "another use, name a function that makes its PyTorch module as model.kind."
    )


def _own_head(head: str, settings: Any, arguments: Arguments) -> Any:
    """The class that the model brings for this head, or None to use the library's."""
    is_brought = head in json.loads(arguments["architecture"]).get("auto_map", {})
    is_known = type(settings) in getattr(_import(), head)._model_mapping
    if is_brought and not (is_known or arguments.get("trust_remote_code")):
        raise _untrusted(arguments)
    return _own_class(head, arguments)


def unallocated(head: str, settings: Any, arguments: Arguments) -> Any:
    torch = _import("torch")
    dtype = getattr(torch, arguments.get("param_dtype", "float32"))
    own = _own_head(head, settings, arguments)
    with torch.device("meta"), quiet():
        if own:
            return own._from_config(settings, dtype=dtype)
        return getattr(_import(), head).from_config(settings, dtype=dtype, trust_remote_code=False)


def pretrained_weights(arguments: Arguments) -> HostWeights:
    """All that its files hold, and the buffers that the library computes."""
    torch = _import("torch")
    settings = configuration(arguments)
    head = usual_head(settings)
    model_class = _own_head(head, settings, arguments) or getattr(_import(), head)
    # Otherwise the library sends the name of a model that has only .bin files to a service.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    try:
        with quiet():
            module, report = model_class.from_pretrained(
                arguments["pretrained"],
                config=settings,
                revision=arguments.get("revision") or "main",
                dtype=getattr(torch, arguments.get("param_dtype", "float32")),
                output_loading_info=True,
                trust_remote_code=False,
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
    module = unallocated(head, settings, arguments)
    names = {name.replace(".", "/") for name, _ in module.named_parameters(remove_duplicate=False)}
    dtypes = {weights[name].dtype for name in names & weights.keys()}
    # bfloat16 would round away what a merge or an average has added, and a label's last digits.
    if np.dtype(np.float32) in dtypes or "scale" in arguments:
        module.float()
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
    if last.bias is None or abs(center) > 5000 * abs(scale):
        cause = "the model's head has no bias" if last.bias is None else "float32 would blur it"
        raise RecipeError(
            f"--format transformers: the label cannot be given in its own units, as {cause}. Use "
            "--format safetensors."
        )
    last.weight.data *= scale
    last.bias.data = last.bias.data * scale + center


def read_processor(source: str, arguments: Arguments) -> dict[str, Json]:
    """The keys of [model] and [data] that do what its image processor does."""
    names = "preprocessor_config.json", "processor_config.json"
    if not any(hub.find(source, name, _KEY, matters=True) for name in names):
        if "mean" in arguments and "std" in arguments:
            return {}
        raise RecipeError(
            f"{_KEY}: it has no image processor to say how its pixels are normalized. Give "
            "model.mean and model.std, which are [0] and [1] for pixels from 0 to 1."
        )
    try:
        with quiet():
            processor = _import().AutoImageProcessor.from_pretrained(
                arguments["pretrained"],
                revision=arguments.get("revision"),
                trust_remote_code=bool(arguments.get("trust_remote_code")),
            )
    except (ValueError, OSError) as error:
        if "trust_remote_code" in str(error):
            raise _untrusted(arguments) from None
        raise RecipeError(f"{_KEY}: its image processor: {files.reason(error)}") from None
    fields = json.loads(processor.to_json_string())
    suggested: dict[str, Json] = {
        "data.resample": _RESAMPLING.get(fields.get("resample"), "bilinear")
    }
    if fields.get("do_normalize"):
        suggested["model.mean"] = np.ravel(fields["image_mean"]).tolist()
        suggested["model.std"] = np.ravel(fields["image_std"]).tolist()
    return suggested | _resizing(fields)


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
