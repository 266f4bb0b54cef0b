"""A table's encoding as JAX code, which an exported model holds."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config.errors import InputError, listing
from trainer.core.data.table.cells import Missing
from trainer.core.data.table.encoder import FARTHEST, Categorical, Encoder, Numeric
from trainer.core.data.table.survey import TYPES
from trainer.core.protocols.data import Preprocessing
from trainer.core.protocols.spec import Batch

_EXAMPLES = 16


def preprocessing(encoder: Encoder, missing: Missing) -> Preprocessing:
    refused = [
        *(f"{name!r} is text or a list" for name in encoder.texts),
        *(f"{c.name!r} is hashed" for c in encoder.categorical if c.buckets),
        *(
            f"{c.name!r} is a {TYPES[encoder.readings[c.name]]}"
            for c in encoder.numeric
            if TYPES[encoder.readings[c.name]] != "number"
        ),
    ]
    if refused:
        advice = (
            "Use --format transformers." if encoder.tokenizer else "Train without such columns."
        )
        raise InputError(
            f"An export reads numbers and categories, but {listing(refused)}. {advice}"
        )
    random = np.random.default_rng(0)
    examples = {c.name: _numbers(c, random) for c in encoder.numeric}
    for column in encoder.categorical:
        examples[column.name] = random.choice(np.array([*column.vocabulary, ""], object), _EXAMPLES)
    categories = {column.name: _ids(column, missing) for column in encoder.categorical}
    return Preprocessing(examples, partial(_encode, encoder, missing.numbers), categories)


def _numbers(column: Numeric, random: np.random.Generator) -> np.ndarray:
    low, high = column.usual
    values = random.uniform(low, high, _EXAMPLES).astype(np.float32)
    return np.where(column.flagged & (random.random(_EXAMPLES) < 0.2), np.nan, values)


def _ids(column: Categorical, missing: Missing) -> dict[str, int]:
    """Also under the other spellings that the table's reader takes for the same value."""
    ids = {name: number for number, name in enumerate(column.vocabulary, 1)}
    others = {f"{name}.0": number for name, number in ids.items() if name.lstrip("-").isdecimal()}
    caseless: dict[str, int] = {name: ids[name] for name in ("true", "false") if name in ids}
    caseless |= dict.fromkeys(missing.spellings, ids[""]) if "" in ids else {}
    for name, number in caseless.items():
        others |= dict.fromkeys([name, name.upper(), name.title()], number)
    return others | ({"NaN": ids[""]} if "" in ids else {}) | ids


def _encode(encoder: Encoder, markers: list[float], columns: Batch) -> Batch:
    rows = len(next(iter(columns.values())))
    parts = [jnp.zeros((rows, 0))]
    for column in encoder.numeric:
        parts += [part[:, None] for part in _scaled(column, markers, columns[column.name])]
    if encoder.one_hot and encoder.categorical:
        hot = [jax.nn.one_hot(columns[c.name], c.size) for c in encoder.categorical]
        parts.append(jnp.concatenate(hot, axis=1)[:, np.argsort(encoder.one_hot_places)])
    arrays = {"x": jnp.concatenate(parts, axis=1)}
    if encoder.categorical and not encoder.one_hot:
        arrays["ids"] = jnp.stack([columns[c.name] for c in encoder.categorical], axis=1)
    return arrays


def _scaled(column: Numeric, markers: list[float], values: jax.Array) -> list[jax.Array]:
    is_missing = jnp.isnan(values)
    for marker in markers:
        is_missing |= values == marker
    rounded = float(np.float32(column.center[0]))
    centred = values - rounded - (column.center[0] - rounded)
    scaled = jnp.where(is_missing, 0, centred * column.gain[0]).clip(-FARTHEST, FARTHEST)
    scaled = scaled / jnp.sqrt(1 + (scaled / 3) ** 2) if column.smooth else scaled
    return [scaled, is_missing.astype(jnp.float32)] if column.flagged else [scaled]
