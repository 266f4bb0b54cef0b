"""A pretrained model's tokenizer, as `transformers` reads it, in a form that a run can store."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from trainer.config.errors import RecipeError
from trainer.core.engine.host import files, hub, notices
from trainer.core.kits.pytorch.record_files import EMBEDDINGS, TAGGING

_KEY = "data.tokenizer"


def auto_tokenizer(source: str, job: str | None = None) -> Any:
    """For embeddings, it lowers the case where sentence-transformers would."""
    transformers = notices.import_extra("transformers", "This data's tokenizer", "trainer[torch]")
    name, _, revision = (source, "", "") if source.startswith("/") else source.partition("@")
    options = {"add_prefix_space": True} if job == TAGGING else {}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision or "main", trust_remote_code=False, **options
        )
    except Exception as error:
        raise RecipeError(
            f"data.tokenizer: {source} has no tokenizer that can be read: {files.reason(error)}"
        ) from None
    path = job == EMBEDDINGS and hub.find(source, "sentence_bert_config.json", _KEY)
    if path and tokenizer.is_fast and hub.read_settings(path, _KEY).get("do_lower_case"):
        normalizers = notices.import_extra("tokenizers", "A tokenizer").normalizers
        steps = [normalizers.Lowercase(), tokenizer.backend_tokenizer.normalizer]
        tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(
            [step for step in steps if step is not None]
        )
    return tokenizer


def read_tokenizer(source: str, context: int, job: str | None = None) -> dict[str, Any]:
    """The library amends some tokenizer.json files, and says on which side a text is cut."""
    tokenizer = auto_tokenizer(source, job)
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise RecipeError(f"data.tokenizer: {source} has no tokenizer.json, nor files to make one.")
    side = tokenizer.truncation_side
    cut = {
        "max_length": context,
        "strategy": "LongestFirst",
        "direction": side.title(),
        "stride": 0,
    }
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": context,
        "model_input_names": tokenizer.model_input_names,
        "truncation_side": side,
        "padding_side": tokenizer.padding_side,
        "pad_token": tokenizer.eos_token,
        **tokenizer.special_tokens_map,
        **({"add_prefix_space": True} if job == TAGGING else {}),
    }
    content = {
        "tokenizer.json": json.dumps(definition | {"padding": None, "truncation": cut}),
        "tokenizer_config.json": json.dumps(settings, indent=1),
    }
    return {"files": content, "context": context, "size": len(tokenizer)}


def padding_with(content: Mapping[str, str], pad: int) -> dict[str, str]:
    """A tokenizer's files, changed to pad with the id by which a decoder finds a text's end."""
    added = json.loads(content["tokenizer.json"])["added_tokens"]
    token = next((each["content"] for each in added if each["id"] == pad), None)
    settings = json.loads(content["tokenizer_config.json"]) | {"pad_token": token}
    return {**content, "tokenizer_config.json": json.dumps(settings, indent=1)}


def encode_columns(columns: Sequence[Any], stored: Mapping[str, Any]) -> np.ndarray:
    """For each row of one Arrow column or two, its tokens' ids and types, both padded with -1."""
    cells = [column.cast("string").fill_null("").to_pylist() for column in columns]
    texts = list(zip(*cells, strict=True)) if cells[1:] else cells[0]
    words = np.full((len(texts), 2, stored["context"]), -1, np.int32)
    for row, encoding in zip(words, backend(stored).encode_batch(texts), strict=True):
        row[:, : len(encoding.ids)] = encoding.ids, encoding.type_ids
    return words


def backend(stored: Mapping[str, Any]) -> Any:
    return _built(stored["files"]["tokenizer.json"])


@lru_cache(maxsize=1)
def _built(definition: str) -> Any:
    tokenizer = notices.import_extra("tokenizers", "A tokenizer").Tokenizer.from_str(definition)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.
