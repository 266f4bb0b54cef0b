"""A table as people really save it reads the same as the clean file."""

import csv
import gzip
import io
import json
import re
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from trainer import InputError
from trainer.core.engine.protocols.data import DataRequest
from trainer.core.kits.tables.data import cells, dates
from trainer.core.kits.tables.data.data import TableData
from trainer.core.kits.tables.data.dialect import Hints
from trainer.core.kits.tables.data.reader import TableFiles

NAMES = ["size", "price", "town", "day", "kind"]
TOWNS = ["Orléans", "Bern, BE", 'the "old" port', "two\nlines", None]
ROWS = [
    [
        None if i % 7 == 3 else i * 1.25 - 4,
        1000 + 1731 * i,
        TOWNS[i % 5],
        f"2024-03-{i + 1:02}",
        "ab"[i % 2],
    ]
    for i in range(24)
]


def text(rows=ROWS, names=NAMES, cell=lambda value: value, separator=",", **options):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, **{"lineterminator": "\n", **options})
    writer.writerows([*([names] if names else []), *([cell(v) for v in row] for row in rows)])
    return buffer.getvalue()


def european(value):
    return (
        f"{value:,}".translate(str.maketrans(",.", ".,"))
        if isinstance(value, int | float)
        else value
    )


def day(form):
    return lambda v: datetime.fromisoformat(v).strftime(form) if str(v).startswith("2024-") else v


def parquet():
    columns = dict(zip(NAMES, map(list, zip(*ROWS, strict=True)), strict=True))
    columns["day"] = [datetime.fromisoformat(value).date() for value in columns["day"]]
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(columns), buffer, row_group_size=5)
    return buffer.getvalue()


def json_lines(missing=None):
    rows = ([missing if value is None else value for value in row] for row in ROWS)
    return "".join(json.dumps(dict(zip(NAMES, row, strict=True))) + "\n" for row in rows)


def ragged():
    return text([row + [""] * (i % 3) for i, row in enumerate(ROWS)])


FORMS = {
    "semicolons": text(separator=";"),
    "tabs": text(separator="\t"),
    "pipes": text(separator="|"),
    "decimal commas": text(cell=european, separator=";"),
    "quoted decimal commas": text(cell=european),
    "thousands": text(cell=lambda v: f"{v:,}" if isinstance(v, int) else v),
    "thousands by spaces": text(
        cell=lambda v: f"{v:,}".replace(",", "\u00a0") if isinstance(v, int) else v
    ),
    "currency": text(cell=lambda v: f"${v:,}.00" if isinstance(v, int) else v),
    "trailing minus": text(cell=lambda v: f"{-v}-" if isinstance(v, float) and v < 0 else v),
    "bom": text().encode("utf-8-sig"),
    "utf-16": text(separator="\t").encode("utf-16"),
    "crlf": text().replace("\n", "\r\n"),
    "no last line end": text().rstrip(),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "spaces in cells": text(cell=lambda v: f" {'' if v is None else v} "),
    "spaces before quotes": re.sub(r",(?! BE)", ", ", text()),
    "blank rows": text([r for row in ROWS for r in (row, [], [""] * 5)]),
    "title rows": "Sales report\nExported on Monday, by hand\n\n" + text(),
    "padded title rows": "Sales report;;;;\n;;;;\n" + text(separator=";"),
    "excel's separator line": "sep=;\n" + text(separator=";"),
    "unnamed empty columns": text([["", *row, "", ""] for row in ROWS], ["", *NAMES, "", ""]),
    "an unnamed index": text([[i, *row] for i, row in enumerate(ROWS)], ["", *NAMES]),
    "ragged ends": ragged(),
    "day first": text(cell=day("%d/%m/%Y")),
    "month first": text(cell=day("%m/%d/%y")),
    "month names": text(cell=day("%d %b %Y")),
    "gzip": gzip.compress(text().encode()),
    "gzipped tabs": gzip.compress(text(separator="\t").encode()),
    "json lines": json_lines(),
    "json lines with NA": json_lines("NA"),
    "parquet": parquet(),
    **{
        f"missing as {w}": text(cell=lambda v, w=w: w if v is None else v)
        for w in ("NA", "?", "null", "#N/A")
    },
}


def encoded(content, request=None, **options):
    if content is not None:
        Path("t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    table = TableData(**{"path": "t.csv", "label": "kind"} | options)
    data = table.open(request or DataRequest(holdout=0.25, label="classes"))
    return data, [source[np.arange(len(source))] for source in (data.train, data.heldout) if source]


def assert_as_clean(content, **options):
    (data, parts), (clean, clean_parts) = encoded(content, **options), encoded(text())
    assert (
        data.schema.encoder["encoder"]["categorical"]
        == clean.schema.encoder["encoder"]["categorical"]
    )
    for part, clean_part in zip(parts, clean_parts, strict=True):
        for name, array in clean_part.items():
            assert_allclose(part[name], array, atol=1e-6)


@pytest.mark.parametrize("block", [2**22, 300])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled(3)
def test_each_form_reads_as_the_clean_file(sh, form, block, monkeypatch):
    monkeypatch.setattr("trainer.core.kits.tables.data.block.BLOCK_CHARACTERS", block)
    assert_as_clean(FORMS[form])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_another_encoding_is_read_once_it_is_named(sh, encoding):
    assert_as_clean(text().encode(encoding), encoding=encoding)


def test_keys_that_first_appear_late_in_json_lines_are_read(sh, monkeypatch):
    monkeypatch.setattr("trainer.core.kits.tables.data.block.BLOCK_CHARACTERS", 50_000)
    lines = ['{"a": 1, "kind": "x"}\n'] * 4000 + ['{"kind": "y", "late": 5, "seen": [1, 2]}\n']
    Path("1.jsonl").write_text("".join(lines))
    Path("2.jsonl").write_text('{"later": 7, "kind": "y"}\n')
    request = DataRequest(label="classes", takes_words=True)
    encoder = encoded(None, request, path="*.jsonl")[0].schema.encoder["encoder"]
    assert {c["name"]: c["center"] for c in encoder["numeric"]} == {
        "a": [1],
        "late": [5],
        "later": [7],
    }
    assert encoder["lists"] == ["seen"]


def test_no_header_a_glob_and_the_recipes_missing_list(sh):
    assert_as_clean(text(names=None), columns=NAMES)
    with pytest.raises(InputError, match=r"no header.*data\.columns"):
        encoded(text(names=None))
    marked = [[-200.0 if row[0] is None else row[0], *row[1:]] for row in ROWS]
    assert "-200,0" in text(marked, cell=european, separator=";")
    assert_as_clean(text(marked, cell=european, separator=";"), missing=[-200])
    Path("part1.csv").write_text(text(ROWS[:9]))
    Path("part2.csv").write_text(text([row[::-1] for row in ROWS[9:]], NAMES[::-1], separator=";"))
    assert_as_clean(None, path="part*.csv")


def spoilt(row, column, value):
    rows = [list(each) for each in ROWS]
    rows[row][column] = value
    return text(rows)


@pytest.mark.parametrize("block", [2**22, 300])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        # Rows 3, 8, 13 and 18 take two lines each.
        (spoilt(20, 0, "twelve"), "line 26: 'twelve' in the column 'size' is not a number"),
        (spoilt(0, 1, "inf"), "line 2: 'inf'"),
        (spoilt(5, 3, "2024-02-30"), "line 8: '2024-02-30' in the column 'day' is not a date"),
        (text() + "1,2\n", "line 31: 2 cells where there are 5"),
        (text() + '1,2,"open,2024-01-01,a\n', "line 31: a quote opens"),
        ("a;kind\n1.234;x\n2.500;y\n", "line 2.*data.decimal"),
        ('a,kind\n"1,100",x\n"2,500",y\n', "line 2.*data.decimal"),
        ("a,kind\n01/02/2024,x\n03/04/2024,y\n", "line 2.*data.date_order"),
        ("", "is empty"),
        ("a,kind\n", "no row with a label"),
        ("a,Kind\n1,x\n", "Did you mean 'Kind'"),
        (b"PK\x03\x04", "spreadsheet"),
        (gzip.compress(text().encode())[:-30], "cannot be read"),
        ('{"a": 1, "kind": "x"}\n{"a": \n', "line 2: not JSON"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_what_cannot_be_read_is_named(sh, content, message, block, monkeypatch):
    monkeypatch.setattr("trainer.core.kits.tables.data.block.BLOCK_CHARACTERS", block)
    with pytest.raises(InputError, match=message):
        encoded(content)


def test_the_named_key_settles_an_ambiguity(sh):
    for decimal, center in ((".", 1.867), (",", 1867)):
        data, _ = encoded("a;kind\n1.234;x\n2.500;y\n", DataRequest(), decimal=decimal)
        assert data.schema.encoder["encoder"]["numeric"][0]["center"] == pytest.approx([center])


def test_limits_are_refused(sh):
    with pytest.raises(InputError, match="limit of 20,000"):
        encoded(",".join(["kind", *(f"c{i}" for i in range(20_000))]) + "\n")
    with pytest.raises(InputError, match="limit of 4 MiB"):
        encoded(spoilt(2, 2, "x" * 5 * 2**20))
    with pytest.raises(InputError, match="100,000 values"):
        encoded("a,kind\n" + "".join(f"1,k{i}\n" for i in range(100_001)))


def test_encoding_is_fitted_on_training_rows_only(sh):
    rows = [*ROWS[:18], *([1e3, 5, "elsewhere", *row[3:]] for row in ROWS[18:])]
    request = DataRequest(holdout=0.25, split="order", label="values", scale_label=True)
    data, (train, held) = encoded(text(rows), request, label="price", drop=["day", "kind"])
    size, price = (np.array([row[i] for row in rows[:18]], float) for i in (0, 1))
    scaled = np.nan_to_num((size - np.nanmean(size)) / np.nanstd(size))
    assert_allclose(train["x"], np.column_stack([scaled, np.isnan(size)]), atol=1e-6)
    assert_allclose(train["y"], (price - price.mean()) / price.std(), atol=1e-6)
    assert data.schema.spec.vocabularies == {"town": 6}
    assert train["ids"].all()
    assert not held["ids"].any()


def test_splits_are_stratified_or_keep_groups_whole(sh):
    content = "n,site,kind\n" + "".join(f"{i},s{i % 20},{'ab'[i < 30]}\n" for i in range(200))
    _, (train, held) = encoded(content, DataRequest(holdout=0.2, label="classes"))
    assert np.bincount(held["y"]).tolist() == [34, 6]
    assert len({*train["x"][:, 0], *held["x"][:, 0]}) == 200
    data, (_, held) = encoded(
        None, DataRequest(holdout=0.2, split="group", label="classes"), group="site"
    )
    (n,) = data.schema.encoder["encoder"]["numeric"]
    sites = np.round(held["x"][:, 0] / n["gain"] + n["center"]).astype(int) % 20
    assert np.unique(sites, return_counts=True)[1].tolist() == [10] * 4


def test_hashing_is_stable(sh):
    _, (train,) = encoded("a,kind\nfoo,x\nbar,y\nfoo,y\n", DataRequest(), hashed={"a": 1000})

    def bucket(checksum):  # SplitMix64 of the CRC-32, in Python's own integers.
        x = checksum + 0x9E3779B97F4A7C15
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return (x ^ x >> 31) % 1000

    assert train["ids"][:, 0].tolist() == [
        bucket(0x8C736521),
        bucket(0x76FF8CAA),
        bucket(0x8C736521),
    ]


def test_a_table_is_encoded_once_and_a_torn_cache_is_made_again(sh, monkeypatch):
    _, (first, _) = encoded(text())
    with monkeypatch.context() as patch:
        patch.setattr(TableFiles, "blocks", None)
        Path("t.csv").rename("moved.csv")
        assert_array_equal(encoded(None, path="moved.csv")[1][0]["x"], first["x"])
    next(Path("cache").rglob("train.x")).write_bytes(b"")
    assert_array_equal(encoded(text())[1][0]["x"], first["x"])


@pytest.mark.parametrize(
    ("written", "order", "meant"),
    [
        ("2019-11-24 00:01:03.979311+02:00", "dmy", "2019-11-23T22:01:03"),
        ("2020-02-29T23:59:59Z", "mdy", "2020-02-29T23:59:59"),
        ("3/4/99 12:05 AM", "mdy", "1999-03-04T00:05:00"),
        ("3.4.2021 18.30", "mdy", "2021-04-03T18:30:00"),
        ("September 9, 1950", "dmy", "1950-09-09T00:00:00"),
        ("1:02:03 pm", "clock", "1970-01-01T13:02:03"),
    ],
)
def test_dates(written, order, meant):
    seconds, _ = dates.moments(pa.array([written]), order, cells.Missing())
    assert seconds[0] == datetime.fromisoformat(meant).replace(tzinfo=UTC).timestamp()


WORDS = st.text("ab é,;|\t\"'\n=5", max_size=8).map(str.strip)


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.floats(allow_nan=False, allow_infinity=False), WORDS, WORDS),
        min_size=1,
        max_size=12,
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(".,"),
)
def test_generated_tables_round_trip(
    tmp_path_factory, rows, separator, encoding, end, quoting, decimal
):
    path = tmp_path_factory.getbasetemp() / "generated.csv"
    written = [[repr(number).replace(".", decimal), *words] for number, *words in rows]
    content = text(written, ["n", "first", "second"], separator=separator, quoting=quoting)
    path.write_bytes(content.replace("\n", end).encode(encoding))
    (block,) = TableFiles(str(path), Hints(expected=["first"])).blocks("Reading")
    numbers, strays = cells.numbers(block.columns["n"], decimal, cells.Missing())
    assert not strays.any()
    words = (block.columns[name].to_pylist() for name in ("first", "second"))
    assert list(zip(numbers.tolist(), *words, strict=True)) == rows


def test_a_headerless_file_keeps_its_sparse_rows_and_columns(sh):
    hints = Hints(columns=["y", "a", "b"], label="y")
    for content, a in (
        ("1,5,\n0,6,\n", ["5", "6"]),
        ("5,,\n1,2,3\n4,5,6\n", ["", "2", "5"]),
        ("7,8\n", ["7"]),
    ):
        Path("t.csv").write_text(content)
        (block,) = TableFiles("t.csv", hints).blocks("Reading")
        assert block.columns["a"].to_pylist() == a


def test_only_evidence_in_the_training_file_settles_a_later_doubt(sh):
    Path("new.csv").write_text("day,kind\n3/1/2024,a\n4/1/2024,b\n")
    request = DataRequest(eval_path="new.csv", label="classes")
    with pytest.raises(InputError, match="date_order"):
        encoded("day,kind\n2024-03-01,a\n2024-03-21,b\n", request)
    _, (train, new) = encoded("day,kind\n3/1/2024,a\n3/21/2024,b\n", request)
    assert_array_equal(new["x"][0], train["x"][0])


def test_thousands_stay_apart_as_categories_and_markers_match_float32():
    assert cells.canonical(pa.array(["1", "1.0", "1,000"])).to_pylist() == ["1", "1", "1,000"]
    values, _ = cells.numbers(pa.array([-99.9, 1], pa.float32()), ".", cells.Missing([-99.9]))
    assert_array_equal(values, [np.nan, 1])
