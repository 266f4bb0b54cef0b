"""What `kind = "transformers"` asks of that library. It is imported only when this is used."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.errors import RecipeError, suggestion
from trainer.core.engine.host import files, hub, notices
from trainer.core.engine.protocols.model import Arguments, HostWeights
from trainer.core.engine.protocols.spec import Json

_KEY = "model.pretrained"
# Our own fields of a stored architecture.
_COMMITS = "code_commits"
SENTENCES = "sentence_files"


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


def read_architecture(source: str, trusts: bool) -> dict[str, Json]:
    """Its config.json. Code from other repositories is pinned to their present commits."""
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
    return fields


def sentence_files(arguments: Arguments) -> dict[str, Json]:
    return json.loads(arguments.get("architecture", "{}")).get(SENTENCES, {})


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
    fields = {name: value for name, value in fields.items() if name not in (_COMMITS, SENTENCES)}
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


def has_head(settings: Any, head: str) -> bool:
    autos = [name for name in dir(_import()) if name.startswith("AutoModel")]
    if head not in autos:
        raise RecipeError(f"model.head: transformers has no {head!r}. {suggestion(head, autos)}")
    is_own = head in getattr(settings, "auto_map", {})
    return is_own or type(settings) in getattr(_import(), head)._model_mapping


def most_positions(module: Any) -> int | None:
    """None if it has no limit. RoBERTa's positions begin after its padding's."""
    longest = getattr(module.config.get_text_config(), "max_position_embeddings", None) or 0
    for name, layer in module.named_modules():
        if name.endswith("position_embeddings") and getattr(layer, "padding_idx", None) is not None:
            longest = min(longest, layer.num_embeddings - layer.padding_idx - 1)
    return longest if longest > 0 else None


def decayed(module: Any) -> str:
    """A regex for the weights that `Trainer` decays, by the shortest endings of all the others."""
    chosen = _import().Trainer.get_decay_parameter_names(None, module)
    endings = set()
    for name in {name for name, _ in module.named_parameters()} - set(chosen):
        parts = name.split(".")
        ends = (".".join(parts[start:]) for start in reversed(range(len(parts))))
        own = (end for end in ends if not any(each.endswith(end) for each in chosen))
        endings.add(next(own, name).replace(".", "/"))
    return f"^(?!.*({'|'.join(sorted(endings))})$)" if endings else ""


def reads_token_types(module: Any) -> bool:
    return getattr(module.config, "type_vocab_size", 0) > 1 or module.config.model_type == "xlnet"


def _own_head(head: str, settings: Any, arguments: Arguments) -> Any:
    """The class that the model brings for this head, or None to use the library's."""
    if not has_head(settings, head):
        raise RecipeError(f"model.head: transformers has no {head} for {settings.model_type}.")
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


def pretrained_weights(head: str, settings: Any, arguments: Arguments) -> HostWeights:
    """All that its files hold, and the buffers that the library computes."""
    from trainer.core.kits.pytorch.tensors import arrays_of

    torch = _import("torch")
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
    missing = {name.replace(".", "/") for name in report["missing_keys"]}
    unique = {name.replace(".", "/") for name, _ in module.named_parameters()}
    unique |= {name.replace(".", "/") for name, _ in module.named_buffers(remove_duplicate=False)}
    return {name: array for name, array in arrays_of(module).items() if name in unique - missing}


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


def image_processor(source: str, arguments: Arguments) -> Any:
    names = "preprocessor_config.json", "processor_config.json"
    if not any(hub.find(source, name, _KEY, matters=True) for name in names):
        if "mean" in arguments and "std" in arguments:
            return None
        raise RecipeError(
            f"{_KEY}: it has no image processor to say how its pixels are normalized. Give "
            "model.mean and model.std, which are [0] and [1] for pixels from 0 to 1."
        )
    try:
        with quiet():
            return _import().AutoImageProcessor.from_pretrained(
                arguments["pretrained"],
                revision=arguments.get("revision"),
                backend="pil",
                trust_remote_code=bool(arguments.get("trust_remote_code")),
            )
    except (ValueError, OSError) as error:
        if "trust_remote_code" in str(error):
            raise _untrusted(arguments) from None
        raise RecipeError(f"{_KEY}: its image processor: {files.reason(error)}") from None


def portable(processor: Any) -> str:
    """Its settings. Code that it brings gives way to the library's usual steps, to be proved."""
    fields = json.loads(processor.to_json_string())
    fields.pop("processor_class", None)
    if fields.pop("auto_map", None):
        steps = dict.fromkeys(["do_resize", "do_center_crop", "do_rescale", "do_normalize"], False)
        fields = steps | fields | {"image_processor_type": "BitImageProcessor"}
    return json.dumps(fields)
