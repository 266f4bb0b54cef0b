"""A pretrained tokenizer, with all that its other files declare, as `transformers` reads them."""

import json
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from trainer.config.errors import RecipeError
from trainer.core.engine.data import inputs
from trainer.core.engine.host import hub, notices
from trainer.core.engine.protocols.data import Inherited
from trainer.core.kits.language.data.tokenizer import USUAL_ENDS, Subwords

_KEY = "data.tokenizer"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(
    source: str, end_token: str | None, inherited: Inherited | None = None
) -> dict[str, Any]:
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
    definition = _text(file)

    def settings(name: str, matters: bool = False) -> dict[str, Any]:
        path = hub.find(home, name, _KEY, matters)
        return hub.read_settings(path, _KEY) if path else {}

    config = settings("tokenizer_config.json", matters=True)
    model = settings("config.json")
    generation = settings("generation_config.json", matters=True)
    vocabulary = Subwords(definition).vocabulary
    declared = {**settings("special_tokens_map.json"), **{k: v for k, v in config.items() if v}}
    special = {
        name: _content(value)
        for name, value in declared.items()
        if name.endswith("_token") and isinstance(value, dict | str)
    }
    parts = json.loads(definition)
    amendments = _added_tokens(parts, vocabulary, declared, model) | _spaces(parts, config, model)
    if inherited and inherited.encoder.get("definition") == definition:
        amendments = inherited.encoder.get("amendments", {})  # The weights know those ids.
    vocabulary |= {each["content"]: each["id"] for each in amendments.get("added_tokens", ())}
    if end_token is not None and end_token not in vocabulary:
        raise RecipeError(f"data.end_token: the tokenizer has no token {end_token!r}.")
    end = end_token or special.get("eos_token") or _undeclared_end(vocabulary, model)
    encoder: dict[str, Any] = {
        "definition": definition,
        "special": special | ({"eos_token": end} if end else {}),
    }
    optional = {
        "amendments": amendments,
        "generation": generation,
        "ends": [*_ids(generation.get("eos_token_id")), *_ids(model.get("eos_token_id"))],
    }
    encoder |= {name: value for name, value in optional.items() if value}
    return encoder | _templates(home, config)


def with_template(template: str, for_tools: str | None = None) -> dict[str, str]:
    """Some templates print today's date, which must stay the same for as long as the run lasts."""
    stored = {"template": template} | ({"tool_template": for_tools} if for_tools else {})
    is_dated = any("strftime_now" in source for source in stored.values())
    return stored | ({"date": str(date.today())} if is_dated else {})


def _templates(home: str, config: Mapping[str, Any]) -> dict[str, str]:
    given = config.get("chat_template")
    named = {e["name"]: e["template"] for e in given} if isinstance(given, list) else {}
    named |= {"default": given} if isinstance(given, str) else {}
    if path := hub.find(home, "chat_template.jinja", _KEY, matters=not named):
        named = {"default": _text(path)}
        if path := hub.find(home, "additional_chat_templates/tool_use.jinja", _KEY):
            named["tool_use"] = _text(path)
    return with_template(named["default"], named.get("tool_use")) if named.get("default") else {}


def _added_tokens(
    parts: Mapping[str, Any],
    vocabulary: Mapping[str, int],
    declared: Mapping[str, Any],
    model: Mapping[str, Any],
) -> dict[str, Any]:
    """tokenizer.json's list, if the other files add tokens to it or change their flags."""
    before = {token["content"]: token for token in parts.get("added_tokens") or ()}
    tokens = dict(before)
    ids = dict(vocabulary)

    def add(content: str, flags: Mapping[str, Any]) -> None:
        number = ids.get(content, len(ids))
        if number < model.get("vocab_size", number + 1):  # Else the model has no row for it.
            ids[content] = number
            usual = {"normalized": not flags.get("special")}
            own = {flag: bool(flags.get(flag, usual.get(flag))) for flag in _FLAGS}
            tokens[content] = {"id": number, "content": content, **own}

    numbered = declared.get("added_tokens_decoder", {})
    for number in sorted(numbered, key=int):
        add(numbered[number]["content"], numbered[number])
    named = [value for name, value in declared.items() if name.endswith("_token")]
    for name in ("additional_special_tokens", "extra_special_tokens"):
        named += declared[name] if isinstance(declared.get(name), list) else []
    for token in named:
        if isinstance(token, dict | str) and _content(token) not in tokens:
            add(_content(token), (token if isinstance(token, dict) else {}) | {"special": True})
    return {} if tokens == before else {"added_tokens": list(tokens.values())}


def _spaces(
    parts: Mapping[str, Any], config: Mapping[str, Any], model: Mapping[str, Any]
) -> dict[str, Any]:
    """Llama 2's file puts a space after each special token, and `transformers` overrules it."""
    is_llama = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
    is_overruled = is_llama and model.get("model_type", "llama") == "llama"
    if not is_overruled or "ByteLevel" in str([parts.get("pre_tokenizer"), parts.get("decoder")]):
        return {}
    scheme = "always" if config.get("legacy") else "first"
    metaspace = {
        "type": "Metaspace",
        "replacement": "\u2581",
        "prepend_scheme": "never" if config.get("add_prefix_space") is False else scheme,
        "split": False,
    }
    return {"normalizer": None, "pre_tokenizer": metaspace}


def _undeclared_end(vocabulary: dict[str, int], model: dict[str, Any]) -> str | None:
    numbers = _ids(model.get("eos_token_id"))[:1]
    if end := next((token for token, each in vocabulary.items() if each in numbers), None):
        return end
    end = next((token for token in USUAL_ENDS if token in vocabulary), None)
    notices.say(
        f"No tokenizer_config.json names an end token, so {repr(end) if end else 'a newline'} goes "
        "between documents. data.end_token chooses another."
    )
    return end


def _ids(value: Any) -> list[int]:
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is int]


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def _text(path: Path) -> str:
    with inputs.reading(path):
        return path.read_text("utf-8")
