"""The encoding belongs to the weights: what is inherited from another run, or shared by sources.

A kind of data adopts what it can of `request.inherited`, and puts new ids after the old ones.
`check_encoding` then compares the result with the original, and refuses what still differs.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from trainer.config.errors import RecipeError, listing
from trainer.core.built_in import built_in
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.data import DataRequest, DataSchema, Dataset, Inherited
from trainer.core.engine.protocols.spec import DataSpec, Json

_REFUSALS = {
    "mixture": "data.sources: each must be encoded as the one before it is, but {why}.",
    "fork": "data: the run's state cannot be carried, as {why}, and its weights would mean "
    "something else here. Start a new run, and choose among them with [warm_start].",
    "teacher": "targets: a teacher's weights would mean something else here, as {why}. Read the "
    "data as its run did.",
    "warm_start": "warm_start: the other run's weights would mean something else here, as {why}. "
    "Leave out {weights} with warm_start.exclude, or take them all the same with "
    "warm_start.encoder = false.",
}


class Misfit(NamedTuple):
    """A way in which data is not encoded as it was for some weights.

    Attributes:
        array: The array of a batch that it concerns.
        is_shape: Whether only that array's shape differs, which a convolution does not mind.
    """

    why: str
    array: str
    is_shape: bool = False


def keep_places(before: list[str], now: list[str], what: str, inherited: Inherited) -> list[str]:
    """Classes or characters. Those that the weights know keep their numbers, and others follow."""
    known = set(before)
    new = [name for name in now if name not in known]
    if new == now and not inherited.whole:  # Another job, for which the head must be left out.
        return now
    if new:
        notices.say(f"{inherited.by}: the {what} {listing(map(repr, new))} get new ids.")
    return [*before, *new]


def inherit(data: Dataset, request: DataRequest) -> Dataset:
    """Data of any kind, as a new run must read it for the weights that it inherits."""
    if request.schema or not request.inherited:
        return data
    if request.inherited.spec:
        spec = _with_room(data.schema, request.inherited.spec, request)
        data = replace(data, schema=replace(data.schema, spec=spec))
    check_encoding(data, request.inherited, lambda misfit: [])
    return data


def _with_room(schema: DataSchema, before: DataSpec, request: DataRequest) -> DataSpec:
    """The spec with room for all the weights' ids and classes, even if the data lacks some."""
    spec = schema.spec
    inherited = request.inherited
    if _have_same_columns(before, spec) and "encoder" not in schema.encoder:
        sizes = {name: max(n, before.vocabularies[name]) for name, n in spec.vocabularies.items()}
        has_grown = sizes != before.vocabularies
        earlier = before.generations if has_grown else before.generations[:-1]
        spec = replace(spec, vocabularies=sizes, earlier_vocabularies=list(map(list, earlier)))
    lacking = (before.outputs or 0) - (spec.outputs or 0)
    keeps_head = inherited and inherited.whole and inherited.by != "teacher"
    if keeps_head and lacking > 0 and _has_classes(before, request) and _has_classes(spec, request):
        counts = [*spec.class_counts, *[0] * lacking] if spec.class_counts else []
        spec = replace(spec, outputs=before.outputs, class_counts=counts)
    return spec


def check_encoding(
    data: Dataset, inherited: Inherited, dependents: Callable[[Misfit], list[str]]
) -> None:
    """Refuse data in which the inherited weights would mean something else.

    Args:
        dependents: Those of the weights that a misfit concerns. Where all the weights are taken,
            it is asked only about shapes.
    """
    for misfit in _misfits(data, inherited):
        if inherited.whole and not misfit.is_shape:
            raise _refusal(inherited, misfit.why)
        if names := dependents(misfit):
            raise _refusal(inherited, misfit.why, listing(names, 6))


def check_same_tokenizer(encoder: Mapping[str, Json], inherited: Inherited) -> None:
    """The refusal of `check_encoding`, for a reader to give before it tokenizes a large file."""
    if inherited.whole and not _is_same_tokenizer(inherited, encoder):
        raise _refusal(inherited, "it had another data.tokenizer")


def probe_spec(spec: DataSpec, before: DataSpec, misfit: Misfit) -> DataSpec:
    """A spec under which just those weights change their shape that the misfit concerns."""
    if misfit.is_shape:
        return replace(spec, example={**spec.example, misfit.array: before.example[misfit.array]})
    name = misfit.array if misfit.array in spec.example else "x"
    if name == "y" or name not in spec.example:
        return replace(spec, outputs=(spec.outputs or 0) + 1)
    form = spec.example[name]
    wider = jax.ShapeDtypeStruct(tuple(size + 1 for size in form.shape), form.dtype)
    spec = replace(spec, example={**spec.example, name: wider})
    if name == "ids":
        sizes = {column: size + 1 for column, size in spec.vocabularies.items()}
        return replace(spec, vocabularies=sizes | {"": 1}, earlier_vocabularies=())
    if name == "words":
        return replace(spec, word_buckets=(spec.word_buckets or 0) + 1)
    return replace(spec, knots=())


def _refusal(
    inherited: Inherited, why: str, weights: str = "those that it concerns"
) -> RecipeError:
    return RecipeError(_REFUSALS[inherited.by].format(why=why, weights=weights))


def _misfits(data: Dataset, inherited: Inherited) -> Iterator[Misfit]:
    """Arrays of the user's own making are taken to be scaled and numbered as before."""
    before = inherited.encoder
    now = data.schema.encoder
    if data.text_codec and not _is_same_tokenizer(inherited, now):
        yield Misfit("it had another data.tokenizer", "y")
    elif "encoder" in before and "encoder" in now:
        yield from _table_misfits(before["encoder"], now["encoder"])
    elif "encoder" in before or "encoder" in now:
        yield from (Misfit("only one of the two is a table", name) for name in ("x", "ids", "y"))
    elif "classes" in before and "classes" in now:
        yield from _image_misfits(before, now)
    elif not (data.text_codec or {"label", "has_no_text", "classes"} & now.keys()):
        for key in [key for key in now if key in before and not _agree(before[key], now[key])]:
            why = f"data.kind fitted its {key!r} anew, and not from request.inherited"
            yield from (Misfit(why, name) for name in ("x", "y"))
    if inherited.spec:
        yield from _array_misfits(inherited.spec, data.schema.spec, "encoder" in now)


def _is_same_tokenizer(inherited: Inherited, now: Mapping[str, Json]) -> bool:
    before = inherited.encoder
    if "alphabet" in before and "alphabet" in now and inherited.by != "teacher":
        return now["alphabet"].startswith(before["alphabet"])
    identity = built_in("tokenizer", "identity")
    return bool(before.get("has_no_text")) or identity(now) == identity(before)


def _table_misfits(before: Json, now: Json) -> Iterator[Misfit]:
    for array, key in (("x", "numeric"), ("ids", "categorical"), ("words", "texts")):
        old, new = (_columns(table, key) for table in (before, now))
        odd = sorted(
            n for n in {*old, *new} if not (n in old and n in new and _agree(old[n], new[n]))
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
    if not _agree(old["classes"], new["classes"]):
        yield Misfit(f"its classes were {listing(map(repr, old['classes']), 5)}", "y")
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


def _image_misfits(before: Mapping[str, Json], now: Mapping[str, Json]) -> Iterator[Misfit]:
    if not _agree(before["classes"], now["classes"]):
        yield Misfit(f"its classes were {listing(map(repr, before['classes']), 5)}", "y")
    if "levels" in before and now.get("levels", before["levels"]) != before["levels"]:
        low, high = before["levels"][:2]
        yield Misfit(f"its images ran from {low:g} to {high:g}, and these do not", "x")
    if before.get("fit") != now.get("fit"):
        yield Misfit("it had another data.crop, data.stretch or data.resample", "x")


def _array_misfits(before: DataSpec, now: DataSpec, is_table: bool) -> Iterator[Misfit]:
    for name in sorted(before.example.keys() & now.example.keys() - {"y", "weight", "ids"}):
        old, new = before.example[name], now.example[name]
        why = f"its {name!r} was {old.dtype}{list(old.shape)} and not {new.dtype}{list(new.shape)}"
        if (old.dtype == np.uint8) != (new.dtype == np.uint8):
            yield Misfit(f"{why} (models scale bytes, and only bytes)", name)
        elif name == "x" and old.shape != new.shape and old.dtype.kind != "i" and not is_table:
            yield Misfit(f"{why} (for images, see data.size and data.channels)", name, True)
    if before.vocabularies and now.generations[: len(before.generations)] != before.generations:
        yield Misfit("its categories had other ids", "ids")


def _agree(before: Json, now: Json) -> bool:
    """Whether they are the same but for entries that one has beyond the other's."""
    if isinstance(before, list) and isinstance(now, list | tuple):
        return all(map(_agree, before, now))
    if isinstance(before, dict) and isinstance(now, dict):
        return all(_agree(before[key], now[key]) for key in before.keys() & now.keys())
    return before == now


def _has_classes(spec: DataSpec, request: DataRequest) -> bool:
    is_whole = "y" in spec.example and spec.example["y"].dtype.kind in "iub" and not spec.label_form
    return request.label in (None, "classes") and bool(spec.class_counts or is_whole)


def _have_same_columns(before: DataSpec, now: DataSpec) -> bool:
    return bool(now.vocabularies) and list(before.vocabularies) == list(now.vocabularies)
