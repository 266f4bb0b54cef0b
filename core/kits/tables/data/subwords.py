"""A table's text, or a pair of texts, as a pretrained model's own tokens."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from trainer.config.errors import RecipeError
from trainer.core.engine.host import files, notices
from trainer.core.kits.tables.data.block import Block


def read_tokenizer(source: str, context: int) -> dict[str, Any]:
    """For the run to store. It is read by transformers, which amends some tokenizer.json files."""
    transformers = notices.import_extra("transformers", "A table's tokenizer", "trainer[torch]")
    name, _, revision = (source, "", "") if source.startswith("/") else source.partition("@")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision or "main", trust_remote_code=False
        )
        definition = json.loads(tokenizer.backend_tokenizer.to_str())
    except Exception as error:
        raise RecipeError(
            f"data.tokenizer: {source} has no tokenizer that can be read: {files.reason(error)}"
        ) from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise RecipeError(f"data.tokenizer: {source} has no tokenizer's files.")
    cut = {"max_length": context, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": context,
        "model_input_names": tokenizer.model_input_names,
        "pad_token": tokenizer.eos_token,
        **tokenizer.special_tokens_map,
    }
    content = {
        "tokenizer.json": json.dumps(definition | {"padding": None, "truncation": cut}),
        "tokenizer_config.json": json.dumps(settings, indent=1),
    }
    return {"files": content, "context": context, "size": len(tokenizer)}


def encode(block: Block, names: Sequence[str], stored: Mapping[str, Any]) -> np.ndarray:
    """For each row its tokens' ids and their types, both padded with -1."""
    columns = [block.columns[name].cast("string").fill_null("").to_pylist() for name in names]
    texts = list(zip(*columns, strict=True)) if columns[1:] else columns[0]
    words = np.full((block.length, 2, stored["context"]), -1, np.int32)
    encodings = _built(stored["files"]["tokenizer.json"]).encode_batch(texts)
    for row, encoding in zip(words, encodings, strict=True):
        row[:, : len(encoding.ids)] = encoding.ids, encoding.type_ids
    return words


@lru_cache(maxsize=1)
def _built(definition: str) -> Any:
    tokenizer = notices.import_extra("tokenizers", "A tokenizer").Tokenizer.from_str(definition)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.
