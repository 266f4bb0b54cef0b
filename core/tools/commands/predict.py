"""`predict`: one row of predictions for each row of a file."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainer.config.errors import InputError, suggestion
from trainer.config.overrides import Overrides
from trainer.core.engine.host import files, notices
from trainer.core.engine.inference.predictor import Predictor
from trainer.core.engine.inference.trained import TrainedModel, text_codec
from trainer.core.engine.protocols.text import SamplingParams
from trainer.core.engine.storage.outputs import check_output
from trainer.core.engine.storage.stored import Step, StoredRun

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SIGNED_NUMBER = re.compile(r"[-+][$€£¥]?[\d.,' ]+([eE][-+]?\d+)? ?[%$€£¥]?")


def predict_file(
    path: Path,
    file: str,
    out: Path,
    keep: Sequence[str] = (),
    weights: str | None = None,
    step: Step = None,
    set: Overrides | None = None,
    how: SamplingParams | None = None,
    blend: float | None = None,
) -> dict[str, Any]:
    """Write CSV, Parquet or JSON Lines, by `out`'s ending, with the columns `keep` in front."""
    run = StoredRun.open(path, set, blend)
    is_array = Path(file).is_dir() or Path(file).suffix in (".npz", ".npy")
    is_prompts = not is_array and text_codec(run)
    suffixes = (".jsonl",) if is_prompts else tuple(_WRITERS)
    given = [value for value in run.overrides.values() if isinstance(value, str)]
    check_output(out, suffixes, path, file, *given, weights=weights)
    if is_prompts:
        from trainer.core.kits.language.answering import answer_file

        return answer_file(run, file, out, how or SamplingParams(temperature=0), weights, step)
    trained, on_device = TrainedModel.load(run, weights, step)
    predictor = Predictor(trained, on_device)
    source = predictor.read(file)
    names = source.names
    keep = [part for name in keep for part in ([name] if name in names else name.split(","))]
    keep = list(dict.fromkeys([*source.always_kept, *keep]))
    for name in keep:
        if name not in names:
            raise InputError(f"--keep {name}: {file} has no such column. {suggestion(name, names)}")
        if name == "prediction" or name.startswith("probability_"):
            raise InputError(f"--keep {name}: the output has its own column of that name.")

    def tables() -> Iterator[pa.Table]:
        empty = True
        for columns, arrays in source.parts:
            kept = {name: columns[name] for name in keep}
            found = predictor.columns(arrays)
            is_nested = out.suffix.lower() == ".jsonl"
            found = {n: a.tolist() for n, a in found.items()} if is_nested else _flat(found)
            yield pa.table(kept | found)
            empty = False
        if empty:
            raise InputError(f"{file} has no rows to predict.")

    with files.replacing(out) as partial:
        rows = _WRITERS[out.suffix.lower()](partial, tables())
    if predictor.task is None:
        notices.say(
            "These are the model's own outputs, not classes or actions. Where it has "
            "several, `prediction` repeats the first."
        )
    return {"out": out, "rows": rows, "step": trained.step, "unseen": dict(source.unseen)}


def _flat(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Several values for an example get a column each, and `prediction` is the first."""
    flat: dict[str, np.ndarray] = {}
    for name, array in columns.items():
        values = array.reshape(len(array), -1)
        each = {f"{name}_{k}": values[:, k] for k in range(values.shape[1])}
        flat |= {name: values[:, 0]} | (each if len(each) > 1 else {})
    return flat


def _write_csv(path: Path, tables: Iterable[pa.Table]) -> int:
    rows = 0
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        for table in tables:
            if not rows:
                writer.writerow(map(_as_text, table.column_names))
            columns = map(_cells, table.columns)
            writer.writerows(zip(*columns, strict=True))
            rows += len(table)
    return rows


def _cells(column: pa.ChunkedArray) -> Iterable[str | None]:
    if pa.types.is_list(column.type):
        return (_as_text(" ".join(map(str, cell or ()))) for cell in column.to_pylist())
    if pa.types.is_string(column.type):
        return map(_as_text, column.to_pylist())
    return column.cast(pa.string()).to_pylist()


def _write_json_lines(path: Path, tables: Iterable[pa.Table]) -> int:
    rows = 0
    with path.open("w", encoding="utf-8") as file:
        for table in tables:
            for row in table.to_pylist():
                print(json.dumps(row, ensure_ascii=False, default=str), file=file)
            rows += len(table)
    return rows


def _as_text(cell: str | None) -> str | None:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    risky = cell is not None and len(cell) > 1 and cell.startswith(_FORMULA_STARTS)
    return f"'{cell}" if risky and not _SIGNED_NUMBER.fullmatch(str(cell)) else cell


def _write_parquet(path: Path, tables: Iterator[pa.Table]) -> int:
    import pyarrow.parquet

    first = next(tables)
    rows = len(first)
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            try:
                writer.write_table(table.cast(first.schema))
            except pa.ArrowException as error:
                raise InputError(
                    f"A kept column changes its type part-way ({error}). Write CSV."
                ) from None
            rows += len(table)
    return rows


_WRITERS = {".csv": _write_csv, ".parquet": _write_parquet, ".jsonl": _write_json_lines}
