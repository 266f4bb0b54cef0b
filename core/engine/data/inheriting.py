"""The encoding belongs to the weights: what is inherited from another run, or shared by sources.

A kind of data adopts what it can of `request.inherited`, and puts new ids after the old ones.
`check_encoding` then compares the result with the original, and refuses what still differs. A kit
names its own comparison under "misfits" in the table of built-ins.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trainer.config.errors import RecipeError, listing
from trainer.core.built_in import PARTS, built_in
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.data import DataRequest, Dataset, Inherited
from trainer.core.engine.protocols.spec import DataSpec, Json

_REFUSALS = {
    "mixture": "data.sources: each must be encoded as the one before it is, but {why}.",
    "fork": "data: the run's state cannot be carried, as {why}, and its weights would mean "
    "something else here. Start a new run, and choose among them with [warm_start].",
    "average": "These weights cannot be averaged, as the first run's mean something else: {why}.",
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


def in_heads_order(classes: list[str], known: Sequence[str]) -> list[str]:
    """A pretrained head is kept for as many classes, so each name that it knows keeps its place."""
    if len(known) != len(classes):
        return classes
    places = {name.casefold(): place for place, name in enumerate(known)}
    named = {places[name.casefold()]: name for name in classes if name.casefold() in places}
    others = (name for name in classes if name not in named.values())
    return [named[place] if place in named else next(others) for place in range(len(known))]


def inherit(data: Dataset, request: DataRequest) -> Dataset:
    """Data of any kind, as a new run must read it for the weights that it inherits."""
    if request.schema or not request.inherited:
        return data
    if request.inherited.spec:
        spec = _with_room(data, request.inherited.spec, request)
        data = replace(data, schema=replace(data.schema, spec=spec))
    check_encoding(data, request.inherited, lambda misfit: [])
    return data


def _with_room(data: Dataset, before: DataSpec, request: DataRequest) -> DataSpec:
    """The spec with room for all the weights' ids and classes, even if the data lacks some."""
    spec = data.schema.spec
    inherited = request.inherited
    if _have_same_columns(before, spec) and not data.keeps_ids:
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
            raise refusal(inherited, misfit.why)
        if names := dependents(misfit):
            raise refusal(inherited, misfit.why, listing(names, 6))


def encoding_digest(encoder: Mapping[str, Json]) -> str:
    """For a file of weights, which may be published and so must not hold the data's values."""
    meanings = (built_in("meaning", kit)(encoder) for kit in PARTS["meaning"])
    meaning = next(filter(None, meanings), encoder)
    return hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()


def refusal(inherited: Inherited, why: str, weights: str = "those that it concerns") -> RecipeError:
    return RecipeError(_REFUSALS[inherited.by].format(why=why, weights=weights))


def _misfits(data: Dataset, inherited: Inherited) -> list[Misfit]:
    """A kit that knows either encoder compares them. A user's arrays are taken to be as before."""
    for kit in PARTS["misfits"]:
        if (found := built_in("misfits", kit)(data, inherited)) is not None:
            return found
    before = inherited.encoder
    now = data.schema.encoder
    found = class_misfits(before, now)
    if not (data.text_codec or {"label", "has_no_text", "classes"} & now.keys()):
        for key in [key for key in now if key in before and not agree(before[key], now[key])]:
            why = f"data.kind fitted its {key!r} anew, and not from request.inherited"
            found += [Misfit(why, "x"), Misfit(why, "y")]
    return [*found, *array_misfits(inherited.spec, data.schema.spec)]


def class_misfits(before: Mapping[str, Json], now: Mapping[str, Json]) -> list[Misfit]:
    if "classes" not in before.keys() & now.keys() or agree(before["classes"], now["classes"]):
        return []
    return [Misfit(f"its classes were {listing(map(repr, before['classes']), 5)}", "y")]


def array_misfits(before: DataSpec | None, now: DataSpec) -> Iterator[Misfit]:
    if before is None:
        return
    for name in sorted(before.example.keys() & now.example.keys() - {"y", "weight", "ids"}):
        old, new = before.example[name], now.example[name]
        why = f"its {name!r} was {old.dtype}{list(old.shape)} and not {new.dtype}{list(new.shape)}"
        if (old.dtype == np.uint8) != (new.dtype == np.uint8):
            yield Misfit(f"{why} (models scale bytes, and only bytes)", name)
        elif name == "x" and old.shape != new.shape and old.dtype.kind != "i":
            yield Misfit(why, name, is_shape=True)
    if before.vocabularies and now.generations[: len(before.generations)] != before.generations:
        yield Misfit("its categories had other ids", "ids")


def agree(before: Json, now: Json) -> bool:
    """Whether they are the same but for entries that one has beyond the other's."""
    if isinstance(before, list) and isinstance(now, list | tuple):
        return all(map(agree, before, now))
    if isinstance(before, dict) and isinstance(now, dict):
        return all(agree(before[key], now[key]) for key in before.keys() & now.keys())
    return before == now


def _has_classes(spec: DataSpec, request: DataRequest) -> bool:
    is_whole = "y" in spec.example and spec.example["y"].dtype.kind in "iub" and not spec.label_form
    return request.label in (None, "classes") and bool(spec.class_counts or is_whole)


def _have_same_columns(before: DataSpec, now: DataSpec) -> bool:
    return bool(now.vocabularies) and list(before.vocabularies) == list(now.vocabularies)
