"""Run folders of formats 2 to 4, each stopped before its end. They are never made again."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from trainer.config.recipe import read_recipe
from trainer.core.engine.assembly.resolve import open_data, resolve_components
from trainer.core.engine.protocols.data import DataSchema
from trainer.core.engine.storage import migrate
from trainer.core.kits.tables.data import words

FOLDERS = Path(__file__).parents[2]
EXPECTED = {
    f"{folder}/{name}": expected
    for folder in ("format-2", "format-3", "format-4")
    for name, expected in json.loads((FOLDERS / folder / "expected.json").read_text()).items()
}


@pytest.mark.filterwarnings(
    "ignore:.*(left|Left) out:trainer.core.engine.host.notices.TrainerWarning"
)
@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.sampled(1)
def test_it_scores_and_resumes_as_when_it_was_written(sh, name):
    pytest.importorskip(EXPECTED[name].get("needs", "trainer"))
    shutil.copytree((FOLDERS / name).parent, "old")
    run, expected = f"old/{Path(name).name}", EXPECTED[name]
    assert sh.json("inspect", run, "--verify")["digest"] == expected["digest"]
    keys = expected.get("key", "data.path").split()
    moved = [f"--set={key}=old/{expected['data']}" for key in keys if "data" in expected]
    rounding = expected.get("tolerance", 0)  # For bfloat16.
    scores = sh.json("eval", run, *moved, "--trust")
    losses = {key: scores[key] for key in expected["loss"]}
    assert losses == pytest.approx(expected["loss"], rounding or 1e-4)
    assert sh.json("resume", run, *moved)["step"] == expected.get("steps", 6)
    for record, then in zip(sh.history(run), expected["history"], strict=True):
        # GRPO's first loss on a rollout is 0 but for rounding.
        for key, value in then.items():
            wanted = None if value is None else pytest.approx(value, rounding or 1e-3, 1e-6)
            assert record[key] == wanted


READINGS = {
    "json": {"kind": "text", "path": "t.json.gz", "tokenizer": "characters", "context": 4},
    "chat": {"kind": "chat", "path": "c.jsonl", "context": 80},
    "images": {"kind": "images", "path": "pictures"},
    "table": {"kind": "table", "path": "t.jsonl", "label": "y"},
}


@pytest.mark.parametrize("name", READINGS)
def test_data_that_is_now_read_in_another_way_keeps_its_ids_and_its_range(sh, name):
    """The expected arrays came from format 2's code."""
    shutil.copytree(FOLDERS / "format-2/reading", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())[name]
    task = "language" if name in ("json", "chat") else "classification"
    data = READINGS[name] | {"holdout": 0, "split": "order"}
    model = {"kind": "gpt", "hidden": None} if task == "language" else {}
    recipe = read_recipe(Path(sh.recipe(data=data, model=model, task={"kind": task})))
    schema = DataSchema.from_json(migrate.data_schema(expected["schema"], recipe))
    train = open_data(resolve_components(recipe), schema)[1].train
    arrays = train[np.arange(len(train))]
    if name == "chat":  # Its one answer has a weight of 0, which format 2 overlooked.
        assert (len(train), arrays["weight"].sum()) == (len(expected["arrays"]["x"]), 0)
    else:
        assert {key: array.tolist() for key, array in arrays.items()} == expected["arrays"]


def test_a_fused_sweep_ranks_as_it_did(sh):
    rows = sh.json("compare", FOLDERS / "format-2/sweep")["rows"]
    assert [row["values"] for row in rows] == [[0.7073035836219788], [0.851159143447876]]


def test_words_keep_their_rows():
    """The low 16 bits of the CRC-32 of "a", of "123456789" (its check value) and of the pair."""
    pair = zlib.crc32(b"a 123456789") % 2**16
    assert words.encode(pa.array(["A, 123456789"]))[0, :4].tolist() == [0xBE43, 0x3926, pair, -1]
