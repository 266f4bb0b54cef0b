"""Files of a pretrained model, from a folder or the Hugging Face Hub."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config.errors import RecipeError
from trainer.core.engine.host import files, notices
from trainer.core.engine.host.tensors import open_safetensors

_NO_ACCESS = (
    " If the name is right, the model is gated or private. Accept its terms on the Hub's page for "
    "{}, and then log in with `hf auth login` or set HF_TOKEN."
)


def find(model: str, name: str, key: str, matters: bool = False) -> Path | None:
    """The file `name` of `model`, which may end in `@revision`, if it has one.

    `key` is the recipe's key that named the model. In the client's offline mode, a file that is not
    in the cache counts as absent, unless it `matters` and the cache does not know it to be so.
    """
    if Path(model).is_absolute():
        return Path(model, name) if Path(model, name).is_file() else None
    hub = _client()
    repository, _, revision = model.partition("@")
    try:
        return Path(hub.hf_hub_download(repository, name, revision=revision or None))
    except Exception as error:
        # The client takes a mirror's plain 404 or 403, without the Hub's code, for being offline.
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        status = next((each.status_code for each in responses if each is not None), None)
        is_unreached = isinstance(error, hub.errors.LocalEntryNotFoundError)
        is_absent = (
            status == 404 if is_unreached else isinstance(error, hub.errors.EntryNotFoundError)
        )
        cached = _cached(model, name) if is_unreached else None
        if is_absent or cached is not None:  # The cache remembers which files the Hub lacks.
            return None
        if is_unreached and hub.constants.HF_HUB_OFFLINE and is_here(model, "config.json"):
            if matters and not _is_unlisted(model, name):
                raise RecipeError(
                    f"{key}: {model} may have a {name}, which is not in the cache, and the Hub is "
                    f"offline. Fetch it with `hf download {repository}`. Or, if the cache has all "
                    f'that you want of it, set {key} = "{fetch(model, "config.json", key).parent}".'
                ) from None
            return None
        advice = _NO_ACCESS.format(repository) if status in (401, 403) else ""
        raise RecipeError(
            f"{key}: {model!r} is not a folder here, and {name} could not be fetched from the "
            f"Hugging Face Hub under that name: {files.reason(error)}{advice}"
        ) from None


def is_here(model: str, name: str) -> bool:
    """Whether this file can be read with no download."""
    if Path(model).is_absolute():
        return Path(model, name).is_file()
    return isinstance(_cached(model, name), str)


def source_of(arguments: Mapping[str, Any]) -> str | None:
    """A model's `pretrained` and `revision`, as the other functions here take them."""
    model = arguments.get("pretrained")
    revision = arguments.get("revision")
    if not isinstance(model, str):
        return None
    if revision and Path(model).is_absolute():
        raise RecipeError("model.revision: it is for a model on the Hub, not for a folder.")
    return f"{model}@{revision}" if revision else model


def commit_of(model: str, key: str) -> str | None:
    """The commit that a name on the Hub means now. The client's cache names its folders so."""
    return None if Path(model).is_absolute() else fetch(model, "config.json", key).parent.name


def _cached(model: str, name: str) -> object:
    repository, _, revision = model.partition("@")
    return _client().try_to_load_from_cache(repository, name, revision=revision or None)


def _is_unlisted(model: str, name: str) -> bool:
    """Whether the cache has a list of the model's files, and this is not among them."""
    hub = _client()
    repository, _, revision = model.partition("@")
    try:
        listed = hub.get_cached_repo_tree(repository, revision=revision or None)
    except hub.errors.CachedRepoTreeNotFoundError:
        return False
    return all(file.path != name for file in listed)


def _client() -> Any:
    return notices.import_extra("huggingface_hub", "A model on the Hub", "huggingface-hub")


def fetch(model: str, name: str, key: str) -> Path:
    if not (path := find(model, name, key)):
        raise RecipeError(f"{key}: {model} has no {name}. Is that the right model or folder?")
    return path


def read_settings(path: Path, key: str) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise RecipeError(f"{key}: its {path.name} is not JSON ({error}).") from None
    if not isinstance(settings, dict):
        raise RecipeError(f"{key}: its {path.name} must hold a JSON object.")
    return settings


def open_weights(model: str, key: str) -> dict[str, Any]:
    """The model's arrays by name, from one safetensors file or several, not yet read."""
    if whole := find(model, "model.safetensors", key):
        return open_safetensors(whole)
    if not (index := find(model, "model.safetensors.index.json", key)):
        raise RecipeError(f"{key}: {model} has no model.safetensors, nor an index of its shards.")
    shards = sorted(set(read_settings(index, key).get("weight_map", {}).values()))
    return {n: t for shard in shards for n, t in open_safetensors(fetch(model, shard, key)).items()}
