"""Files of a pretrained model, from a folder or the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from trainer.config.errors import RecipeError
from trainer.core.host import files, notices
from trainer.core.host.tensors import open_safetensors


def find(model: str, name: str, key: str) -> Path | None:
    """The file `name` of `model`, if it has one. `key` is the recipe's key that named the model."""
    if Path(model).is_absolute():
        return Path(model, name) if Path(model, name).is_file() else None
    hub = notices.import_extra("huggingface_hub", "A model on the Hub", "huggingface-hub")
    try:
        return Path(hub.hf_hub_download(model, name))
    except Exception as error:
        is_offline = isinstance(error, hub.errors.LocalEntryNotFoundError)
        is_absent = isinstance(error, hub.errors.EntryNotFoundError) and not is_offline
        # The client takes a mirror's plain 404, without the Hub's error code, for being offline.
        response = getattr(error.__cause__, "response", None)
        is_absent |= is_offline and response is not None and response.status_code == 404
        # Offline, a model whose config is in the cache is taken to have only what is there too.
        if is_absent or (
            is_offline and isinstance(hub.try_to_load_from_cache(model, "config.json"), str)
        ):
            return None
        raise RecipeError(
            f"{key}: {model!r} is not a folder here, and {name} could not be fetched from the "
            f"Hugging Face Hub under that name: {files.reason(error)}"
        ) from None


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
