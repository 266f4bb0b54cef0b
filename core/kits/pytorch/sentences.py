"""The layers that sentence-transformers puts after a model: its pooling, and perhaps more."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config.errors import RecipeError
from trainer.core.engine.host import hub, notices
from trainer.core.engine.host.tensors import read_safetensors
from trainer.core.engine.protocols.model import HostWeights
from trainer.core.engine.protocols.spec import Json

NAME = "sentence_layers"  # Where the module holds them.
_KEY = "model.pretrained"
_LIST = "modules.json"
_SETTINGS = "sentence_bert_config.json"
_ABOUT = "config_sentence_transformers.json"
_KNOWN = ("Pooling", "Normalize", "Dense")
Files = Mapping[str, Json]


def read_files(source: str, width: int) -> dict[str, Json]:
    """Their settings by file name. A plain encoder gets the mean, as in that library."""

    def read(*names: str) -> dict[str, Json]:
        found = {name: hub.find(source, name, _KEY, matters=name == _LIST) for name in names}
        return {name: json.loads(path.read_bytes()) for name, path in found.items() if path}

    if not (files := read(_LIST)):
        kinds = {"": "Transformer", "1_Pooling": "Pooling"}
        listed = [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate(kinds.items())
        ]
        return {_LIST: listed, "1_Pooling/config.json": {"embedding_dimension": width}}
    for path, kind in _layers(files):
        if kind not in _KNOWN or not path.replace("_", "").isalnum():
            raise RecipeError(f"{_KEY}: its layer {kind} in {path!r} cannot be trained here.")
    layers = read(*(f"{path}/config.json" for path, _ in _layers(files)))
    files |= layers | read(_SETTINGS, _ABOUT)
    includes_prompt = all(each.get("include_prompt", True) for each in layers.values())
    if _prompt(files.get(_ABOUT, {})) and not includes_prompt:
        raise RecipeError(
            f"{_KEY}: its pooling leaves out its default prompt, which cannot be trained here. "
            f"In a copy of it, remove default_prompt_name from {_ABOUT}."
        )
    return files


def default_prompt(source: str) -> str:
    """What the library puts before every text that it encodes."""
    key = "data.tokenizer"
    path = hub.find(source, _ABOUT, key)
    return _prompt(hub.read_settings(path, key) if path else {})


def _prompt(about: Json) -> str:
    return (about.get("prompts") or {}).get(about.get("default_prompt_name")) or ""


def longest(files: Files) -> int | None:
    return files.get(_SETTINGS, {}).get("max_seq_length")


def _layers(files: Files) -> list[tuple[str, str]]:
    return [(each["path"], each["type"].rpartition(".")[2]) for each in files[_LIST][1:]]


def attach(module: Any, files: Files) -> None:
    torch = notices.import_extra("torch", "Embeddings")
    library = notices.import_extra(
        "sentence_transformers.sentence_transformer.modules", "Embeddings", "trainer[torch]"
    )
    layers = torch.nn.Sequential()
    for path, kind in _layers(files):
        with tempfile.TemporaryDirectory() as folder:  # The library reads its older forms too.
            Path(folder, "config.json").write_text(json.dumps(files.get(f"{path}/config.json", {})))
            settings = getattr(library, kind).load_config(folder)
        if name := settings.get("activation_function"):
            settings["activation_function"] = getattr(torch.nn, name.rpartition(".")[2])()
        with torch.device("meta"):
            layers.add_module(path, getattr(library, kind)(**settings))
    module.add_module(NAME, layers)


def embed(module: Any, given: Mapping[str, Any]) -> Any:
    features = {**given, "token_embeddings": module(**given)[0]}
    return getattr(module, NAME)(features)["sentence_embedding"]


def pretrained_weights(source: str, files: Files) -> HostWeights:
    return {
        f"{NAME}/{path}/{name.replace('.', '/')}": array
        for path, kind in _layers(files)
        if kind == "Dense"
        for name, array in read_safetensors(
            hub.fetch(source, f"{path}/model.safetensors", _KEY)
        ).items()
    }


def exported(files: Files, weights: HostWeights, context: int, prompt: str) -> dict[str, Any]:
    """By file name, JSON or arrays. The model was trained with this `prompt` before each text."""
    found = dict(files)
    found[_SETTINGS] = files.get(_SETTINGS, {}) | {
        "max_seq_length": context,
        "do_lower_case": False,
    }
    about = found[_ABOUT] = dict(files.get(_ABOUT, {}))
    if prompt != _prompt(about):
        about["prompts"] = about.get("prompts", {}) | {"default": prompt}
        about["default_prompt_name"] = "default"
    for name, array in weights.items():
        if name.startswith(f"{NAME}/"):
            _, path, *rest = name.split("/")
            found.setdefault(f"{path}/model.safetensors", {})[".".join(rest)] = array
    return found
