"""A table's encoding as JAX code, which an exported model holds."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config.errors import InputError, listing
from trainer.core.engine.data.labels import needs_float64
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.data import Arrays, Preprocessing
from trainer.core.engine.protocols.spec import Batch
from trainer.core.kits.tables.data import labels
from trainer.core.kits.tables.data.block import Block
from trainer.core.kits.tables.data.cells import Missing
from trainer.core.kits.tables.data.encoder import FARTHEST, Categorical, Encoder, Numeric
from trainer.core.kits.tables.data.options import TableOptions
from trainer.core.kits.tables.data.reader import TableFiles
from trainer.core.kits.tables.data.survey import TYPES

_ROWS = 64
_PARTS = 16


def preprocessing(encoder: Encoder, options: TableOptions) -> Preprocessing:
    """Its examples are drawn rows and, if it is still there, rows of the training table."""
    missing = options.absent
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
            "Use --format transformers." if encoder.tokenizer else "Train with them in data.drop."
        )
        raise InputError(
            f"An export reads numbers and categories, but {listing(refused)}. {advice}"
        )
    categories = {column.name: _ids(column, missing) for column in encoder.categorical}
    parts = [_drawn_rows(encoder)]
    try:
        for block in TableFiles(options.path, options.hints()).blocks("Sampling"):
            block = labels.mapped(block, options)
            parts.append(_real_rows(block, encoder, missing))
            for column in encoder.categorical:
                categories[column.name] |= _spellings(block, column, missing)
    except (InputError, KeyError):
        notices.say("The run's table cannot be read, so the export is tried on drawn rows.")
    step = -(-len(parts) // _PARTS)
    examples = {name: np.concatenate([part[name] for part in parts[::step]]) for name in parts[0]}
    offsets = {column.name: column.center[0] for column in encoder.numeric if _is_wide(column)}
    encode = partial(_encode, encoder, missing.numbers, offsets)
    return Preprocessing(examples, encode, categories, offsets)


def _is_wide(column: Numeric) -> bool:
    """Whole numbers, such as years, are exact in float32 up to 2**24."""
    is_exact = all(float(end).is_integer() and abs(end) < 2**24 for end in column.usual)
    return not is_exact and needs_float64(column.center[0] * column.gain[0], 1)


def _drawn_rows(encoder: Encoder) -> Arrays:
    random = np.random.default_rng(0)
    rows = {}
    for column in encoder.numeric:
        low, high = column.usual
        is_missing = column.flagged & (random.random(_ROWS) < 0.2)
        values = random.uniform(low, high, _ROWS).astype(float if _is_wide(column) else np.float32)
        rows[column.name] = np.where(is_missing, np.nan, values.astype(float))
    for category in encoder.categorical:
        rows[category.name] = random.choice(np.array([*category.vocabulary, ""], object), _ROWS)
    return rows


def _real_rows(block: Block, encoder: Encoder, missing: Missing) -> Arrays:
    """Some from all over the block, with numbers as they are read and categories as written."""
    block = block.keep(np.arange(block.length) % -(-block.length // _ROWS) == 0)
    rows = {c.name: c.read(block, encoder.readings[c.name], missing)[:, 0] for c in encoder.numeric}
    return rows | {column.name: _texts(block, column) for column in encoder.categorical}


def _texts(block: Block, column: Categorical) -> np.ndarray:
    return block.columns[column.name].cast("string").fill_null("").to_numpy(zero_copy_only=False)


def _spellings(block: Block, column: Categorical, missing: Missing) -> dict[str, int]:
    """The id of each known value, as the block writes it."""
    ids = column.encode(block, missing, Counter())
    return dict(zip(_texts(block, column)[ids > 0], ids[ids > 0].tolist(), strict=True))


def _ids(column: Categorical, missing: Missing) -> dict[str, int]:
    """Also under the other spellings that the table's reader takes for the same value."""
    ids = {name: number for number, name in enumerate(column.vocabulary, 1)}
    others = {f"{name}.0": number for name, number in ids.items() if name.lstrip("-").isdecimal()}
    caseless: dict[str, int] = {name: ids[name] for name in ("true", "false") if name in ids}
    caseless |= dict.fromkeys(missing.spellings, ids[""]) if "" in ids else {}
    for name, number in caseless.items():
        others |= dict.fromkeys([name, name.upper(), name.title()], number)
    return others | ({"NaN": ids[""]} if "" in ids else {}) | ids


def _encode(
    encoder: Encoder, markers: list[float], offsets: Mapping[str, float], columns: Batch
) -> Batch:
    rows = len(next(iter(columns.values())))
    parts = [jnp.zeros((rows, 0))]
    for column in encoder.numeric:
        scaled = _scaled(column, markers, offsets.get(column.name, 0), columns[column.name])
        parts += [part[:, None] for part in scaled]
    if encoder.one_hot and encoder.categorical:
        hot = [jax.nn.one_hot(columns[c.name], c.size) for c in encoder.categorical]
        parts.append(jnp.concatenate(hot, axis=1)[:, np.argsort(encoder.one_hot_places)])
    arrays = {"x": jnp.concatenate(parts, axis=1)}
    if encoder.categorical and not encoder.one_hot:
        arrays["ids"] = jnp.stack([columns[c.name] for c in encoder.categorical], axis=1)
    return arrays


def _scaled(
    column: Numeric, markers: list[float], offset: float, values: jax.Array
) -> list[jax.Array]:
    """The `values` come without their `offset`."""
    is_missing = jnp.isnan(values)
    for marker in markers:
        is_missing |= values == marker - offset
    center = column.center[0] - offset
    rounded = float(np.float32(center))
    centred = values - rounded - (center - rounded)
    scaled = jnp.where(is_missing, 0, centred * column.gain[0]).clip(-FARTHEST, FARTHEST)
    scaled = scaled / jnp.sqrt(1 + (scaled / 3) ** 2) if column.smooth else scaled
    return [scaled, is_missing.astype(jnp.float32)] if column.flagged else [scaled]
