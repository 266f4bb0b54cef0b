"""A pretrained tokenizer, with the special tokens and the chat template that its files declare."""

from datetime import date
from pathlib import Path
from typing import Any

from trainer.config.errors import RecipeError
from trainer.core.data import inputs
from trainer.core.data.tokenizer import USUAL_ENDS, Subwords
from trainer.core.host import hub, notices

_KEY = "data.tokenizer"


def read_tokenizer(source: str, end_token: str | None) -> dict[str, Any]:
    """The encoder for a run to store, from a tokenizer.json, a folder or a name on the Hub."""
    file = Path(source)
    if not file.is_file():
        if file.suffix == ".json" or file.name in ("character", "char", "chars", "byte"):
            raise RecipeError(
                f'{_KEY}: {source!r} is not "characters", "bytes" or an existing tokenizer.json.'
            )
        file = hub.fetch(source, "tokenizer.json", _KEY)
        home = source
    else:
        home = str(file.absolute().parent)
    with inputs.reading(file):
        definition = file.read_text("utf-8")

    def settings(name: str) -> dict[str, Any]:
        return hub.read_settings(path, _KEY) if (path := hub.find(home, name, _KEY)) else {}

    config = settings("tokenizer_config.json")
    vocabulary = Subwords(definition).vocabulary
    declared = {**settings("special_tokens_map.json"), **{k: v for k, v in config.items() if v}}
    special = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in declared.items()
        if name.endswith("_token") and isinstance(value, dict | str)
    }
    if end_token is not None and end_token not in vocabulary:
        raise RecipeError(f"data.end_token: the tokenizer has no token {end_token!r}.")
    end = (
        end_token
        or special.get("eos_token")
        or _undeclared_end(vocabulary, settings("config.json"))
    )
    encoder = {"definition": definition, "special": special | ({"eos_token": end} if end else {})}

    template = config.get("chat_template")
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    if path := hub.find(home, "chat_template.jinja", _KEY):
        with inputs.reading(path):
            template = path.read_text("utf-8")
    return encoder | with_template(template) if template else encoder


def with_template(template: str) -> dict[str, str]:
    """Some templates print today's date, which must stay the same for as long as the run lasts."""
    return {"template": template} | (
        {"date": str(date.today())} if "strftime_now" in template else {}
    )


def _undeclared_end(vocabulary: dict[str, int], model: dict[str, Any]) -> str | None:
    number = model.get("eos_token_id")
    number = number[0] if isinstance(number, list) and number else number
    if end := next((token for token, each in vocabulary.items() if each == number), None):
        return end
    end = next((token for token in USUAL_ENDS if token in vocabulary), None)
    notices.say(
        f"No tokenizer_config.json names an end token, so {repr(end) if end else 'a newline'} goes "
        "between documents. data.end_token chooses another."
    )
    return end
