"""An awkward table gives the clean table's result, or a message that names the cause."""

import datetime
from collections import Counter
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
import tomli
from numpy.testing import assert_allclose, assert_array_equal

import trainer
from trainer.config.errors import InputError
from trainer.core.engine.data.inputs import Fingerprint
from trainer.core.engine.protocols.data import DataRequest
from trainer.core.kits.tables.data.data import TableData
from trainer.core.kits.tables.data.survey import Trial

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


def recipe(sh, **keys):
    return sh.recipe(data={"kind": None, "path": "t.csv", "label": "y", **keys}, task=None)


def refusal(sh, **keys):
    return sh("count-params", recipe(sh, **keys), status=2).err


def drafted(sh, path="t.csv"):
    """The keys that `init` writes, and the encoder that they give."""
    sh("init", path, "--label", "y", "--out", "d.toml")
    keys = tomli.loads(Path("d.toml").read_text())["data"]
    Path("d.toml").unlink()
    own = {k: v for k, v in keys.items() if k not in ("kind", "holdout", "label", "scaling")}
    return keys, opened(**own).schema.encoder["encoder"]


@pytest.mark.parametrize(
    ("labels", "words", "classes"),
    [
        (["EU", "NA", "SA"], 'data.not_missing = ["NA"]', {"EU": 20, "NA": 20, "SA": 20}),
        (["yes", "NA", "no"], 'data.missing = ["NA"]', {"no": 20, "yes": 20}),
        (["eu", "EU", "EU", "US"], '{ "eu" = "EU" }', {"EU": 45, "US": 15}),
        (["a", "A", "b"], "data.categorical", {"A": 20, "a": 20, "b": 20}),
        (["5 kg", "7 kg", "9 kg"], "data.units", {"5 kg": 20, "7 kg": 20, "9 kg": 20}),
    ],
)
def test_doubtful_labels_are_refused_and_init_settles_them(sh, labels, words, classes):
    write("x,y", [(x, labels[i % len(labels)]) for i, x in enumerate(X)])
    assert words in refusal(sh)
    _, encoder = drafted(sh)
    assert dict(zip(encoder["label"]["classes"], encoder["class_counts"], strict=True)) == classes


def test_na_is_missing_among_numbers_even_where_it_is_a_class(sh):
    write("x,y", [("NA" if i == 5 else x, ["EU", "NA"][i % 2]) for i, x in enumerate(X)])
    (column,) = opened(not_missing=["NA"]).schema.encoder["encoder"]["numeric"]
    assert column["center"] == pytest.approx([np.delete(X, 5).mean()])
    write("x,y", [(x, [0, 1, "NA"][i % 3]) for i, x in enumerate(X)])
    assert len(opened().train) == 40


def test_numbers_with_a_unit_are_refused_until_the_unit_is_named(sh):
    write("mass,y", [(f"{x} kg", f"{2 * x + 9:.3f}°C") for x in X])
    write("mass,y", [(x, f"{2 * x + 9:.3f}") for x in X], "clean.csv")
    assert "data.units" in refusal(sh)
    units = drafted(sh)[0]["units"]
    assert units == {"mass": "kg", "y": "°C"}
    data, clean = opened(units=units), everything(opened("clean.csv").train)
    assert str(everything(data.train)) == str(clean)
    table = TableData("t.csv", "y", units=units)
    ((columns, arrays),) = table.inputs({"mass": [f"{X[0]}kg", X[1]]}, data.schema).parts
    assert columns["mass"][0].as_py() == f"{X[0]}kg"
    assert_array_equal(arrays["x"], clean["x"][:2])
    with pytest.raises(trainer.InputError, match="'700 g' in the column 'mass' is not a number"):
        list(table.inputs({"mass": ["700 g"]}, data.schema).parts)


def test_a_comma_that_could_be_either_mark_is_settled_by_init(sh):
    write("a,y", [(f'"{n},100"', n % 2) for n in range(1, 10)])
    assert "data.decimal" in refusal(sh)
    assert drafted(sh)[1]["numeric"][0]["center"] == [5100]


def test_whole_lists_and_objects_are_categories_only_if_declared(sh):
    line = '{"x": %d, "seen": [%d, 7], "who": {"age": %d}, "y": %d}\n'
    Path("t.csv").write_text("".join(line % (n % 7, n % 3, n % 3, n % 2) for n in range(30)))
    with pytest.raises(trainer.InputError, match=r"'seen' holds lists.*data\.categorical"):
        opened()
    with pytest.raises(trainer.InputError, match=r"'who' holds JSON objects.*data\.drop"):
        opened(drop=["seen"])
    assert opened(categorical=["seen", "who"]).schema.spec.vocabularies == {"seen": 4, "who": 4}
    sh("init", "t.csv", "--label", "y", "--set", f"model.kind={sh.plugin('OnlyX')}")
    assert tomli.loads(Path("t.toml").read_text())["data"]["drop"] == ["who", "seen"]


def test_a_repeated_name_never_takes_that_of_another_column(sh):
    write("x,x,x_2,y", [(x, x**2, x**3, i % 2) for i, x in enumerate(X)])
    write("a,b,c,y", [(x, x**2, x**3, i % 2) for i, x in enumerate(X)], "clean.csv")
    assert_array_equal(everything(opened().train)["x"], everything(opened("clean.csv").train)["x"])


@pytest.mark.parametrize("word", ["Total", "Grand total:", "", "Итого"])
def test_a_row_of_totals_is_refused_and_the_draft_leaves_it_out(sh, word):
    rows = [("ab"[i % 2], x, round(2 * x + 10, 3)) for i, x in enumerate(X)]
    write("shop,x,y", rows, "clean.csv")
    totals = word, *(round(sum(r[k] for r in rows), 3) for k in (1, 2))
    write("shop,x,y", [*rows, totals])
    assert "line 62" in refusal(sh) and "data.skip_last = 1" in refusal(sh)
    assert drafted(sh)[0]["skip_last"] == 1
    clean = opened("clean.csv")
    assert str(everything(opened(skip_last=1).train)) == str(everything(clean.train))
    assert len(opened(skip_last=0).train) == 61
    scored = TableData("clean.csv", "y").read("t.csv", clean.schema)
    assert str(everything(scored)) == str(everything(clean.train))
    write("shop,x,y", [*rows, totals, ("Average", 0.1, 10.2)])
    assert drafted(sh)[0]["skip_last"] == 2


@pytest.mark.parametrize("marker", [-200, -999.0, -99.9])
def test_a_label_that_stands_for_a_missing_one(sh, marker):
    rows = [(x, round(3 + x, 3)) for x in X]
    write("x,y", rows, "clean.csv")
    write("x,y", [(0.5, marker), *rows, (0.7, marker)])
    assert "in 2 row" in refusal(sh) and f'data.missing = ["{marker:g}"]' in refusal(sh)
    missing = drafted(sh)[0]["missing"]
    clean = opened("clean.csv")
    assert str(everything(opened(missing=missing).train)) == str(everything(clean.train))
    assert len(opened(not_missing=missing).train) == 62
    earlier = clean.schema.fingerprint | {"data.eval_path": Fingerprint.of("t.csv")}
    resumed = DataRequest(eval_path="t.csv", schema=replace(clean.schema, fingerprint=earlier))
    assert len(TableData("clean.csv", "y").open(resumed).heldout) == 62
    with pytest.raises(InputError, match="could mean missing"):
        TableData("clean.csv", "y").read("t.csv", clean.schema)


@pytest.mark.parametrize(("marker", "scale"), [(-999, 1e5), (999.9, 1)])
def test_such_a_label_among_prices_or_beside_a_row_of_no_weight(sh, marker, scale):
    rows = [(x, round(scale * (3 + x), 3), 1) for x in X]
    write("x,y,w", [(0.5, marker, 1)] * 3 + rows + [(0.5, 3, 0), (0.5, marker, 0)] * 5)
    assert f"The label {marker}, in 3 row" in refusal(sh, weight="w")
    write("x,y,w", rows, "clean.csv")
    with pytest.raises(InputError, match="in 3 row"):
        TableData("clean.csv", "y", weight="w").read(
            "t.csv", opened("clean.csv", weight="w").schema
        )


@pytest.mark.parametrize("labels", [X, [0, 1] * 30])
def test_one_such_label_is_enough(sh, labels):
    write("x,y", [(0.5, -999), *zip(X, labels, strict=True)])
    assert drafted(sh)[0]["missing"] == ["-999"]


def test_a_high_label_is_left_to_the_user(sh):
    write("x,y", [(0.5, -999), *zip(X, X, strict=True), (0.7, -999), (1, 999), (2, 999)])
    said = sh("init", "t.csv", "--label", "y", "--out", "d.toml", status=2).err
    assert "The label -999" in said and 'data.not_missing = ["999"]' in said


@pytest.mark.parametrize(
    "labels",
    [
        [9.99, 19.99, 29.99, 99.99],
        [-200, -150, 0.5, 300],
        [1, 2.5, 500, 999],
        list(range(-300, 700, 100)),
    ],
)
def test_a_round_or_a_highest_label_is_a_label(sh, labels):
    write("x,y", zip(X, labels * 15, strict=False))
    assert len(opened().train) == 60


@pytest.mark.parametrize(("stride", "split"), [(1, "order"), (59, "reverse"), (7, None)])
def test_rows_in_order_of_time_are_split_by_it(sh, stride, split):
    days = [datetime.date(2024, 12, 1 + row * stride // 2 % 30) for row in range(1, 60)]
    write("day,x,y", zip(days, X[1:], X[1:] + 1, strict=True))
    for out, options in ("d.toml", ()), ("dropped.toml", ('--set=data.drop=["day"]',)):
        sh("init", "t.csv", "--label", "y", "--out", out, *options)
        assert tomli.loads(Path(out).read_text())["data"].get("split") == split


def test_dates_may_be_sorted_only_with_the_month_first(sh):
    days = [f"{1 + row // 10}/{1 + row % 10}/2024" for row in range(60)]
    write("day,paid,x,y", zip(days, ["12/30/2024", "1/25/2024"] * 30, X, X + 1, strict=True))
    sh("init", "t.csv", "--label", "y", "--out", "d.toml")
    assert tomli.loads(Path("d.toml").read_text())["data"]["split"] == "order"


@pytest.mark.parametrize("arrange", [np.sort, lambda x: -np.sort(-x), np.array])
def test_the_ends_and_order_of_a_column_do_not_depend_on_its_blocks(arrange):
    values = arrange(X.round(1))
    trial = Trial()
    for block in np.split(values, [1, 20, 30, 45]):
        trial.add(np.append(block, np.nan))
    counts = sorted(Counter(values.tolist()).items())
    assert trial.ends == dict(counts[:3] + counts[-3:])
    assert trial.is_rising == (list(values) == sorted(values))
    assert trial.is_falling == (list(values) == sorted(values, reverse=True))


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


@pytest.mark.slow
def test_predict_refuses_a_lost_column_and_one_in_another_unit(sh):
    rows = [
        (round(4 + x / 4, 3), x, "pq"[i % 2], "" if i % 2 else x, i % 2) for i, x in enumerate(X)
    ]
    header = "mass,girth,shop,rare,y"
    write(header, rows)
    sh("run", recipe(sh, hashed={"shop": 9}), *TINY)

    def predict(count, change, *options, status=0):
        write(header, [change(*row) for row in rows[:count]], "new.csv")
        return sh("predict", "runs/r", "new.csv", "--out", "p.csv", *options, status=status).err

    said = predict(60, lambda mass, girth, shop, rare, y: (mass, "", "", "", y), status=2)
    assert "'girth', 'shop' has no value" in said
    for scale in (1000, 0.001):
        said = predict(60, lambda mass, *rest, scale=scale: (scale * mass, *rest), status=2)
        assert "60 value(s) of 'mass'" in said and "data.extrapolate" in said
    assert not Path("p.csv").exists()
    assert "Warning" not in predict(60, lambda *row: row)
    assert "Warning" not in predict(9, lambda mass, girth, shop, *_: (mass, girth, shop, "", ""))
    assert "Warning" not in predict(
        60, lambda m, *rest: (1000 * m, *rest), "--set=data.extrapolate=true"
    )
    assert "'girth' has no value" in predict(1, lambda mass, girth, *rest: (mass, "", *rest))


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
