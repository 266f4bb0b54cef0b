"""The ways in which a table is not encoded as it was for some weights."""

import json
from collections.abc import Iterator, Mapping

from trainer.config.errors import listing
from trainer.core.engine.data.inheriting import Misfit, agree, array_misfits, class_misfits
from trainer.core.engine.protocols.data import Dataset, Inherited
from trainer.core.engine.protocols.spec import Json


def misfits(data: Dataset, inherited: Inherited) -> list[Misfit] | None:
    """None if neither is a table. One-hot categories may grow, so `x` may change its width."""
    before = inherited.encoder.get("encoder")
    now = data.schema.encoder.get("encoder")
    if not (before or now):
        return None
    if before and now:
        found = list(_table_misfits(before, now))
    else:
        found = [Misfit("only one of the two is a table", name) for name in ("x", "ids", "y")]
    arrays = array_misfits(inherited.spec, data.schema.spec)
    return found + [misfit for misfit in arrays if not misfit.is_shape]


def meaning(encoder: Mapping[str, Json]) -> Json:
    """What `misfits` compares, or None if this is no table's."""
    table = encoder.get("encoder")
    if not (isinstance(table, dict) and {"numeric", "categorical", "one_hot"} <= table.keys()):
        return None
    columns = [list(_columns(table, key).items()) for key in ("numeric", "categorical", "texts")]
    label = [table["label"][key] for key in ("classes", "center", "scale")]
    return [columns, _tokenizer_of(table), label]


def _table_misfits(before: Json, now: Json) -> Iterator[Misfit]:
    for array, key in (("x", "numeric"), ("ids", "categorical"), ("words", "texts")):
        old, new = (_columns(table, key) for table in (before, now))
        odd = sorted(
            n for n in {*old, *new} if not (n in old and n in new and agree(old[n], new[n]))
        )
        if odd or list(old) != list(new):
            why = (
                f"its table differed in the columns {listing(map(repr, odd or old))} (see "
                "data.drop, data.categorical, data.hashed and data.scaling)"
            )
            yield Misfit(why, array)
    if _tokenizer_of(before) != _tokenizer_of(now):
        yield Misfit("its text went through another data.tokenizer", "words")
    old, new = before["label"], now["label"]
    yield from class_misfits(old, new)
    are_values = not (old["classes"] or new["classes"])
    if are_values and (old["center"], old["scale"]) != (new["center"], new["scale"]):
        yield Misfit(f"its label {old['name']!r} was on another scale", "y")


def _columns(table: Json, key: str) -> dict[str, Json]:
    """For each column in its order, a list of all that fixes its encoding. Ids may be appended."""
    if key == "texts":
        return {name: [name in table.get("lists", ())] for name in table.get(key, ())}
    if key == "categorical":
        return {c["name"]: [c["buckets"], table["one_hot"], *c["vocabulary"]] for c in table[key]}
    return {c["name"]: [len(c["center"]), c["center"], c["gain"], c["flagged"]] for c in table[key]}


def _tokenizer_of(table: Json) -> Json:
    stored = table.get("tokenizer")
    return stored and json.loads(stored["files"]["tokenizer.json"]) | {"truncation": None}
