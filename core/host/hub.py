"""Files of a pretrained model, from a folder or the Hugging Face Hub."""

from pathlib import Path

from trainer.config.errors import RecipeError
from trainer.core.host import files, notices


def fetch(model: str, name: str, key: str) -> Path:
    """The file `name` of `model`. `key` is the recipe's key that named the model."""
    if Path(model).is_absolute():
        if not (Path(model) / name).is_file():
            raise RecipeError(f"{key}: {model} has no {name}.")
        return Path(model) / name
    hub = notices.import_extra("huggingface_hub", "A model on the Hub", "huggingface-hub")
    try:
        return Path(hub.hf_hub_download(model, name))
    except Exception as error:
        raise RecipeError(
            f"{key}: {model!r} is not a folder here, and {name} could not be fetched from the "
            f"Hugging Face Hub under that name: {files.reason(error)}"
        ) from None
