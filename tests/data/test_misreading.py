"""An awkward table gives the clean table's result, or a message that names the cause."""

import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from trainer.core.data.table.data import TableData
from trainer.core.protocols.data import DataRequest

X = np.random.default_rng(0).normal(size=60).round(3)
TINY = ("--set", "run.steps=1")


def write(header, rows, name="t.csv", encoding="utf-8"):
    lines = [header, *(",".join(map(str, row)) for row in rows)]
    Path(name).write_text("\n".join(lines) + "\n", encoding=encoding)
    return name


def opened(path="t.csv", **keys):
    return TableData(path, "y", **keys).open(DataRequest(split="order", holdout=0, takes_ids=True))


def everything(source):
    return source[np.arange(len(source))]


def told(sh, *options, **keys):
    recipe = sh.recipe(data={"kind": None, "path": "t.csv", "label": "y", **keys})
    return sh("run", recipe, *TINY, *options).err


def test_a_class_spelt_na_is_named_and_can_be_kept(sh):
    write("x,y", [(x, ["EU", "NA", "SA"][i % 3]) for i, x in enumerate(X)])
    assert 'data.not_missing = ["NA"]' in told(sh)
    assert len(opened(not_missing=["NA"]).train) == 60
    sh("init", "t.csv", "--label", "y", "--out", "d.toml")
    assert 'not_missing = ["NA"]' in Path("d.toml").read_text()


@pytest.mark.parametrize(
    ("labels", "words"),
    [(["cat", "Cat", "dog"], "differ only in case"), (["5 kg", "7 kg", "9 kg"], "with a unit")],
)
def test_labels_that_should_not_be_separate_classes_are_named(sh, labels, words):
    write("x,y", [(x, labels[i % 3]) for i, x in enumerate(X)])
    assert words in told(sh)
    assert words in told(sh, "--dir", "cached")


def test_a_repeated_name_never_takes_that_of_another_column(sh):
    write("x,x,x_2,y", [(x, x**2, x**3, i % 2) for i, x in enumerate(X)])
    write("a,b,c,y", [(x, x**2, x**3, i % 2) for i, x in enumerate(X)], "clean.csv")
    assert_array_equal(everything(opened().train)["x"], everything(opened("clean.csv").train)["x"])


@pytest.mark.parametrize("word", ["Total", "Grand total:", "", "Итого"])
def test_a_row_of_totals_is_named_and_the_draft_leaves_it_out(sh, word):
    rows = [("ab"[i % 2], x, round(2 * x + 10, 3)) for i, x in enumerate(X)]
    write("shop,x,y", rows, "clean.csv")
    write("shop,x,y", [*rows, (word, *(round(sum(r[k] for r in rows), 3) for k in (1, 2)))])
    assert "line 62" in told(sh)
    assert "line" not in told(sh, "--dir", "clean", path="clean.csv")
    sh("init", "t.csv", "--label", "y", "--out", "d.toml")
    assert "skip_last = 1" in Path("d.toml").read_text()
    assert str(everything(opened(skip_last=1).train)) == str(everything(opened("clean.csv").train))


@pytest.mark.parametrize("days", [23, 31])
def test_a_dotted_date_with_a_short_year_is_a_date(sh, days):
    dates = [datetime.date(2024, 12, day + 1) for day in range(days)]
    for name, form in (("t.csv", "%d.%m.%y"), ("clean.csv", "%Y-%m-%d")):
        write("day,y", [(day.strftime(form), day.day % 2) for day in dates], name)
    assert_array_equal(everything(opened().train)["x"], everything(opened("clean.csv").train)["x"])


@pytest.mark.parametrize(("kind", "first"), [(float, 10**10), (float, 10**15), (Decimal, 10**22)])
def test_long_ids_are_the_same_in_every_form(sh, kind, first):
    ids = [first + 1 + i for i in range(4)]
    table = pa.table({"shop": [*map(kind, ids), None], "y": list("ababa")})
    pyarrow.parquet.write_table(table, "t.parquet")
    data = opened("t.parquet", categorical=["shop"])
    new = TableData("t.parquet", "y").read(write("shop,y", [(i, "a") for i in ids]), data.schema)
    assert_array_equal(everything(new)["ids"], everything(data.train)["ids"][:4])
    assert len(set(everything(new)["ids"].ravel()) - {0}) == 4


def test_a_duration_means_the_same_in_any_unit(sh):
    waits = [datetime.timedelta(seconds=7 * i) for i in range(9)]
    for unit in ("s", "ms"):
        table = pa.table({"wait": pa.array(waits, pa.duration(unit)), "y": list("abc") * 3})
        pyarrow.parquet.write_table(table, f"{unit}.parquet")
    data = opened("s.parquet")
    new = TableData("s.parquet", "y").read("ms.parquet", data.schema)
    assert_allclose(everything(new)["x"], everything(data.train)["x"], atol=1e-6)


def test_an_assumed_encoding_is_named_once(sh):
    write("x,y", [(x, ["кошка", "пёс"][i % 2]) for i, x in enumerate(X)], encoding="cp1251")
    assert told(sh).count("read as Windows-1252") == 1
    assert "Windows-1252" not in told(sh, "--dir", "named", encoding="cp1251")


def test_predict_names_an_empty_column_and_one_in_another_unit(sh):
    rows = [(round(4 + x / 4, 3), x, i % 2) for i, x in enumerate(X)]
    write("mass,girth,y", rows)
    told(sh)
    assert "Warning" not in sh("predict", "runs/r", "t.csv", "--out", "p.csv").err
    for scale in (1000, 0.001):
        write("mass,girth", [(scale * row[0], "") for row in rows], "new.csv")
        said = sh("predict", "runs/r", "new.csv", "--out", "p.csv").err
        assert "'girth' has no value" in said
        assert "60 value(s) of 'mass'" in said


def test_a_workbook_reads_as_its_csv(sh):
    rows = [(x, i, datetime.date(2024, 1 + i % 12, 9), "a,b"[: i % 3]) for i, x in enumerate(X)]
    book = openpyxl.Workbook()
    for row in [["A title"], [], ["x", "y", "day", "kind"], *rows]:
        book.active.append(row)
    book.save("t.xlsx")
    write("x,y,day,kind", [(*row[:3], f'"{row[3]}"') for row in rows])
    assert str(everything(opened("t.xlsx").train)) == str(everything(opened().train))
    Path("t.xlsx").write_bytes(Path("t.xlsx").read_bytes()[:900])
    assert "damaged" in sh("init", "t.xlsx", "--label", "y", status=2).err
