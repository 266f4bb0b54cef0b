"""The keys of `table` data."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from trainer.config.errors import InputError
from trainer.config.schema import BelowOne, Count, Natural
from trainer.core.engine.data.inputs import known_encoding
from trainer.core.kits.tables.data.cells import Missing
from trainer.core.kits.tables.data.dialect import Hints


class AmbiguousError(InputError):
    """A table that can be meant in two ways. `init` writes the likelier one's `keys`.

    Attributes:
        choice: What those keys do, in words.
    """

    def __init__(self, doubt: str, remedy: str, keys: Mapping[str, object], choice: str) -> None:
        super().__init__(f"{doubt} {remedy}")
        self.keys = {f"data.{key}": value for key, value in keys.items()}
        self.choice = f"{doubt} {choice}"


@dataclass(frozen=True)
class TableOptions:
    """docs/reference/recipe.md explains each."""

    path: str
    label: str
    label_type: Literal["classes", "values"] | None = None
    label_map: dict[str, str | int | float | bool] = field(default_factory=dict)
    weight: str | None = None
    group: str | None = None
    columns: list[str] | None = None
    categorical: list[str] = field(default_factory=list)
    hashed: dict[str, Count] = field(default_factory=dict)
    drop: list[str] = field(default_factory=list)
    missing: list[str | int | float] = field(default_factory=list)
    separator: Annotated[str, Field(pattern=r'^[^"\r\n\x{80}-\x{10FFFF}]$')] | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    encoding: Annotated[str | None, AfterValidator(known_encoding)] = None
    scaling: Literal["standard", "robust"] | None = None
    validation: BelowOne | None = None
    text: list[str] | None = None
    not_missing: list[str] | None = None
    skip_last: Natural | None = None
    tokenizer: str | None = None
    context: Count | None = None
    units: dict[str, str] | None = None
    extrapolate: bool | None = None

    @cached_property
    def absent(self) -> Missing:
        return Missing(self.missing, self.not_missing or ())

    def hints(self, expected: Collection[str] = (), columns: Sequence[str] | None = None) -> Hints:
        names = {
            self.label,
            *self.categorical,
            *self.hashed,
            *self.drop,
            *(self.text or ()),
            *expected,
        }
        footer = 0 if expected else self.skip_last or 0  # Other files are read whole.
        return Hints(
            self.separator, self.encoding, self.columns or columns, names, self.label, footer
        )
