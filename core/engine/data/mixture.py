"""`mixture` data: several sources of any kinds, drawn from by weight, with one encoder."""

import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from trainer.config.errors import RecipeError
from trainer.core.engine.data.hashing import merged
from trainer.core.engine.data.mixing import (
    NEUTRAL,
    Example,
    Joined,
    MixedBatches,
    Opened,
    shares_at,
)
from trainer.core.engine.data.sources import example_of
from trainer.core.engine.data.unseen import lineage_of, without_trained
from trainer.core.engine.host import files
from trainer.core.engine.protocols.data import (
    DataKind,
    DataRequest,
    DataSchema,
    Dataset,
    DecodesLabels,
    HasText,
    Inherited,
)
from trainer.core.engine.protocols.spec import DataSpec, Json

_OWN = "mixture"  # The encoder's key for what is not shared.
_SAMPLED_STEPS = 2000


class Ingredient(NamedTuple):
    """One of [[data.sources]]. `open` applies its own keys, such as `holdout`, to a request."""

    name: str
    weight: Callable[[int], float]
    kind: DataKind
    open: Callable[[DataRequest], Dataset]
    shuffle: bool

    @property
    def family(self) -> type:
        """Sources of one family share an encoder."""
        return HasText if isinstance(self.kind, HasText) else type(self.kind)


class Mixture:
    """The other keys of [data] are defaults for every source."""

    def __init__(self, sources: list[Ingredient]) -> None:
        self._sources = sources

    @property
    def lead(self) -> DataKind:
        """The kind that serves a trained model, with the schema of the whole mixture."""
        return self._lead.kind

    @property
    def _lead(self) -> Ingredient:
        return max(
            self._sources,
            key=lambda source: (source.family is HasText, isinstance(source.kind, DecodesLabels)),
        )

    def open(self, request: DataRequest) -> Dataset:
        opened, encoder = self._open_sources(request)
        schema = request.schema or _schema(opened, encoder, request.inherited)
        example = schema.spec.example
        held = {source.name: source.data.heldout for source in opened if source.data.heldout}
        lineage = None
        if request.ancestors:  # One source may train on what another holds out.
            lineage = merged(*(lineage_of(source.data) for source in opened))
            held = {
                n: without_trained(s, lineage, f"data.sources.{n}", True) for n, s in held.items()
            }
        scored = _alike(
            {**{name: example_of(source) for name, source in held.items()}, "": example}
        )
        lead = self.lead
        return Dataset(
            Joined([source.data.train for source in opened if source.data.train], example),
            Joined(list(held.values()), scored) if held else None,
            schema,
            stream=partial(
                MixedBatches, opened, example, request.seed, schema.encoder[_OWN]["start"]
            ),
            text_codec=lead.text_codec(schema) if isinstance(lead, HasText) else None,
            parts={name: Joined([source], scored) for name, source in held.items()},
            usage=partial(_usage, opened),
            lineage=lineage,
        )

    def _open_sources(self, request: DataRequest) -> tuple[list[Opened], dict[str, Json]]:
        """Each is encoded as the last of its family was, or else as the lead's family is."""
        lead = self._lead.family
        shared: dict[type, Inherited] = {}
        inherited = request.inherited
        if inherited:
            encoder = {key: value for key, value in inherited.encoder.items() if key != _OWN}
            inherited = inherited._replace(encoder=encoder, position=None)
        datasets = {}
        for source in sorted(self._sources, key=lambda source: source.family is not lead):
            earlier = shared.get(source.family) or shared.get(lead) or inherited
            schema = request.schema and _schema_of(source.name, request.schema)
            data = source.open(replace(request, schema=schema, inherited=earlier))
            known = shared[source.family].encoder if source.family in shared else {}
            encoder = {**known, **data.schema.encoder, "has_no_text": data.text_codec is None}
            shared[source.family] = Inherited(encoder, True, "mixture", spec=data.schema.spec)
            datasets[source.name] = data
        opened = []
        for source in self._sources:
            data = datasets[source.name]
            last = shared[source.family]
            if not request.schema and _is_narrower(data.schema.spec, last.spec):
                data = source.open(replace(request, inherited=last))
            seed = request.seed + zlib.crc32(source.name.encode()) if source.shuffle else None
            content = json.dumps(
                [dict(data.schema.fingerprint), len(data.train or ()), seed], sort_keys=True
            )
            content = f"{source.name} {files.sha256_text(content)[:12]}"
            opened.append(Opened(source.name, source.weight, data, seed, content))
        return opened, dict(shared[lead].encoder)


def _is_narrower(spec: DataSpec, last: DataSpec | None) -> bool:
    """Whether later sources have added categories that the model takes one-hot."""
    return last is not None and "ids" not in spec.example and spec.vocabularies != last.vocabularies


def _schema(
    opened: list[Opened], encoder: dict[str, Json], inherited: Inherited | None
) -> DataSchema:
    own = {}
    for source in opened:
        stored = json.loads(json.dumps(source.data.schema.to_json()))
        same = [
            key for key, value in source.data.schema.encoder.items() if encoder.get(key) == value
        ]
        rest = {key: value for key, value in stored["encoder"].items() if key not in same}
        own[source.name] = {"schema": stored | {"encoder": rest}, "shared": same}
    start = {"step": inherited.step if inherited else 0, "sources": {}}
    if inherited and _OWN in inherited.encoder:  # Sources that are the same go on from there.
        start = inherited.position or inherited.encoder[_OWN]["start"]
    fingerprint = {
        f"{source.name}: {key}": value
        for source in opened
        for key, value in source.data.schema.fingerprint.items()
    }
    spec = _spec({source.name: source.data.schema.spec for source in opened})
    return DataSchema(spec, fingerprint, encoder | {_OWN: {"sources": own, "start": start}})


def _schema_of(name: str, whole: DataSchema) -> DataSchema:
    own = whole.encoder[_OWN]["sources"][name]
    encoder = {key: whole.encoder[key] for key in own["shared"]} | own["schema"]["encoder"]
    return DataSchema.from_json(own["schema"] | {"encoder": encoder})


def _spec(specs: Mapping[str, DataSpec]) -> DataSpec:
    every = list(specs.values())
    outputs = max(spec.outputs or 0 for spec in every)
    counts = [
        np.pad(s.class_counts, (0, outputs - len(s.class_counts))) for s in every if s.class_counts
    ]
    largest = max(reversed(every), key=lambda spec: sum(spec.vocabularies.values()))
    sizes = {n: max(s.vocabularies.get(n, 0) for s in every) for n in largest.vocabularies}
    return replace(
        largest,
        example=_alike({name: spec.example for name, spec in specs.items()}),
        outputs=outputs or None,
        vocabularies=sizes,
        class_counts=np.sum(counts, axis=0).tolist() if counts else (),
        ignored_label=next((s.ignored_label for s in every if s.ignored_label is not None), None),
    )


def _alike(examples: Mapping[str, Example]) -> Example:
    """The arrays that a batch of all these has."""
    whole = {name: form for example in examples.values() for name, form in example.items()}
    for source, example in examples.items():
        for name, form in whole.items():
            own = example.get(name, form if name in NEUTRAL else None)
            if own is None or (own.shape, own.dtype == np.uint8) != (
                form.shape,
                form.dtype == np.uint8,
            ):
                found = "is missing" if own is None else f"is {own.dtype}{list(own.shape)}"
                raise RecipeError(
                    f"data.sources: in {source!r} an example's {name!r} {found}, but in another "
                    f"source it is {form.dtype}{list(form.shape)}. All must have one form."
                )
            whole[name] = own if own.dtype.kind == "f" else form
    return whole


def _usage(sources: list[Opened], steps: int, batch_size: int) -> list[dict[str, Json]]:
    sampled = np.unique(np.linspace(0, steps - 1, _SAMPLED_STEPS).round().astype(int)).tolist()
    shares = np.mean([shares_at(sources, step) for step in sampled], axis=0).tolist()
    rows = []
    for (name, _, data, *_), share in zip(sources, shares, strict=True):
        examples = round(share * steps * batch_size)
        passes = None if data.stream else examples / (data.epoch or len(data.train or ()))
        rows.append({"name": name, "share": share, "examples": examples, "passes": passes})
    return rows
