"""[[eval.hooks]]."""

import re
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainer
from trainer.core.engine.storage.media import write_media
from trainer.core.engine.storage.store import Store


@pytest.mark.slow
def test_a_hook_chooses_the_best_shows_its_media_and_changes_no_weight(sh, seen):
    sh("run", sh.recipe(eval={"every": 5}), "--dir", "plain")
    evaluation = {
        "every": 5,
        "metric": "nearness",
        "mode": "max",
        "hooks": [{"kind": sh.plugin("show")}],
    }
    assert (
        sh.json("run", sh.recipe(eval=evaluation, log={"tensorboard": True}))["best"]["step"] == 10
    )
    assert sh.digest("runs/r") == sh.digest("plain")
    assert seen == [("hook", 80, (3, 4), [])] * 4
    assert len({record["eval/noise"] for record in sh.history("runs/r")}) == 1

    before = sh.contents("runs")
    assert sh.json("eval", "runs/r", "--media", "shown")["nearness"] == 0
    assert Path("shown/words.txt").read_text() == "<b>step 10</b>"
    assert Path("shown/grid.png").read_bytes() == Path("runs/r/media/10/grid.png").read_bytes()
    assert sh.contents("runs") == before

    board = EventAccumulator("runs/r/tensorboard").Reload()
    assert [event.step for event in board.Images("grid")] == [5, 10, 15, 20]
    assert b"<b>step 20</b>" in board.Tensors("words/text_summary")[-1].tensor_proto.string_val[0]
    sh("report", "runs/r", "--out", "r.html")
    page = Path("r.html").read_text()
    assert page.count("data:image/png") == 4 and page.count('<input type="range" max="3"') == 2
    assert "&lt;b&gt;step 15" in page and not re.search("<b>|https?:", page)

    sh("resume", "runs/r/checkpoints/10", "--dir", "fork", "--stop-at", 10)
    assert sorted(path.name for path in Path("fork/media").iterdir()) == ["10", "5"]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("3", "must return a dict"),
        ("{'../x': 'a'}", "not plain enough"),
        ("{'loss': 1}", "is taken"),
        ("{'a': np.ones(2)}", "trainer.Image"),
        ("{'a': 1}", "there is no 'b' among"),
    ],
)
def test_a_wrong_result_is_explained_and_costs_no_step(sh, value, words):
    hooks = [{"kind": sh.plugin("returning"), "value": value}]
    recipe = sh.recipe(eval={"every": 5, "hooks": hooks, "metric": "b", "mode": "min"})
    assert words in sh("run", recipe, status=1).err
    assert sh.json("inspect", "runs/r")["step"] == 5


@pytest.mark.parametrize("shape", [(2, 5), (2, 5, 1), (2, 5, 3), (2, 5, 4)])
def test_a_picture_reads_back_as_it_was(tmp_path, shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    write_media(
        Store(tmp_path), {"bytes": trainer.Image(pixels), "floats": trainer.Image(pixels / 255)}
    )
    for name in ("bytes", "floats"):
        read = matplotlib.image.imread(tmp_path / f"{name}.png")
        assert_array_equal(np.round(read * 255), pixels.squeeze())


def test_several_pictures_make_a_grid():
    grid = trainer.Image(np.arange(1, 4).repeat(2).reshape(3, 1, 2)).pixels[..., 0]
    assert grid.tolist() == [[1, 1, 0, 2, 2], [0] * 5, [3, 3, 0, 0, 0]]
    with pytest.raises(ValueError, match=r"not shape \(7,\)"):
        trainer.Image(np.zeros(7))
