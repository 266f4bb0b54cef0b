"""A table's label: classes by name, or a value with its scale."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.config.errors import InputError, listing, nearest
from trainer.core.kits.tables.data import cells
from trainer.core.kits.tables.data.block import Block
from trainer.core.kits.tables.data.options import TableOptions

AS_WRITTEN = "\0label"  # The column in which a label stays as it was before `label_map`.


def mapped(block: Block, options: TableOptions) -> Block:
    """The block with `units` taken off its numbers, and `label_map` applied to its label."""
    for name, unit in (options.units or {}).items():
        if name in block.columns and pa.types.is_string(block.columns[name].type):
            bare = pc.replace_substring_regex(block.columns[name], rf"(\d)\pZ*\Q{unit}\E$", r"\1")
            block = replace(block, columns={**block.columns, name: bare})
    if not options.label_map or options.label not in block.columns:
        return block
    text = block.columns[options.label].cast(pa.string())
    old = cells.canonical(pa.array([key.strip() for key in options.label_map]))
    new = pa.array(
        [str(v).lower() if isinstance(v, bool) else str(v) for v in options.label_map.values()]
    )
    text = pc.coalesce(new.take(pc.index_in(cells.canonical(text), old)), text)
    labels = {options.label: text, AS_WRITTEN: block.columns[options.label]}
    return Block({**block.columns, **labels}, block.length, block.place)


def class_names(block: Block, options: TableOptions) -> tuple[pa.Array, pa.Array, np.ndarray]:
    """The label's different texts, their canonical forms (null if missing), and each row's."""
    texts, rows = cells.distinct(block.columns[options.label])
    return texts, options.absent.blank(cells.canonical(texts), classes=True), rows


@dataclass
class Label:
    """How labels become `y`: positions in `classes` or, without any, `(value - center) / scale`."""

    name: str
    classes: list[str] = field(default_factory=list)
    center: float = 0.0
    scale: float = 1.0

    @cached_property
    def _keys(self) -> pa.Array:
        return cells.canonical(pa.array(self.classes, pa.string()))

    def read(self, block: Block, reading: str | None, options: TableOptions) -> np.ndarray:
        """Each row's class or unscaled value, NaN where it has no label."""
        if not self.classes:
            return cells.numbers(block.columns[self.name], reading or ".", options.absent)[0]
        _, keys, rows = class_names(block, options)
        positions = pc.index_in(keys, self._keys).to_numpy(zero_copy_only=False).astype(float)
        unseen = (np.isnan(positions) & keys.is_valid().to_numpy(zero_copy_only=False))[rows]
        if unseen.any():
            cell = block.cell(self.name, int(unseen.argmax()))
            meant = nearest(cell.text, self.classes) or self.classes[0]
            raise InputError(
                f"{cell.place()}: the label {cell.text!r} never occurs in training, where the "
                f"labels are {listing(map(repr, self.classes))}. If it means one of those, map it "
                f'in the recipe or with --set: data.label_map = {{ "{cell.text}" = "{meant}" }}'
            )
        return positions[rows]

    def encode(self, labels: np.ndarray) -> np.ndarray:
        if self.classes:
            return labels.astype(np.int32)
        return ((labels - self.center) / self.scale).astype(np.float32)

    def typed_classes(self) -> np.ndarray:
        """The classes as numbers if that changes no spelling, else as text."""
        for kind in (int, float):
            try:
                if all(str(kind(name)) == name for name in self.classes):
                    return np.array([kind(name) for name in self.classes])
            except ValueError:
                continue
        return np.array(self.classes, object)
