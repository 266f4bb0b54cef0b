"""Pictures, streams and tables in forms that are easily read wrongly."""

import os
from pathlib import Path

import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

import trainer
from trainer.core.engine.assembly.arguments import Bound
from trainer.core.engine.data.stream import StreamData
from trainer.core.kits.vision.images import ImageData
from trainer.protocols import DataRequest


def save(name, pixels, **how):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(name, **how)


def everything(source):
    return source[np.arange(len(source))]


@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("i4", 255), ("u2", 4095), ("i4", 65535)])
def test_wide_pictures_share_one_scale_and_loops_and_pipes_are_left_out(sh, dtype, white):
    save("p/a/0.tif", np.full((2, 2), white / 2 + (white > 1), dtype))
    save("p/b/0.tif", np.full((2, 2), white, dtype))
    Path("p/a/again").symlink_to("..")
    os.mkfifo("p/b/pipe.png")
    x = everything(ImageData("p", channels=1).open(DataRequest()).train)["x"]
    assert x[:, 0, 0, 0].tolist() == [128, 255]


@pytest.mark.parametrize("ending", ["png", "tiff", "jpg"])
def test_the_default_size_is_the_upright_one(sh, ending):
    exif = Image.Exif()
    exif[0x0112] = 6
    for label in "ab":
        save(f"p/{label}/0.{ending}", np.zeros((4, 8), np.uint8), exif=exif)
    assert ImageData("p").open(DataRequest()).schema.spec.example["x"].shape == (8, 4, 3)


def test_splits_are_not_classes_but_trains_are(sh):
    for name in ("a/Training/cat", "a/Testing/cat", "b/train", "b/test tube"):
        save(f"{name}/0.png", np.zeros((2, 2), np.uint8))
    with pytest.raises(trainer.InputError, match="look like splits"):
        ImageData("a").open(DataRequest())
    assert len(ImageData("b").open(DataRequest()).train) == 2


def test_a_picture_must_be_readable_and_may_not_change_during_a_run(sh):
    for name in ("a/0", "b/0", "b/1"):
        save(f"p/{name}.jpg", np.random.default_rng(0).integers(0, 255, (32, 32), np.uint8))
    whole = Path("p/b/1.jpg").read_bytes()
    request = DataRequest(schema=ImageData("p").open(DataRequest()).schema)
    Path("p/b/1.jpg").write_bytes(whole[:600])
    with pytest.raises(trainer.InputError, match=r"b/1\.jpg cannot be decoded"):
        ImageData("p").open(DataRequest())
    Path("p/b/1.jpg").write_bytes(whole)
    assert everything(ImageData("p").open(request).train)["y"].tolist() == [0, 1, 1]
    save("p/b/0.jpg", np.zeros((32, 32), np.uint8))
    with pytest.raises(trainer.InputError, match="has changed"):
        ImageData("p").open(request)


def one(number):
    return {"x": np.float32([number]), "y": np.float32([0])}


def shuffled():
    return grain.MapDataset.range(20).shuffle(seed=1).map(one)


def streamed(make, count, request=None, **keys):
    data = StreamData(Bound(make, {}, {}), **keys).open(request or DataRequest())
    return data, next(data.stream(0, count, np.arange(count), None))["x"].ravel().tolist()


@pytest.mark.parametrize(
    "make", [shuffled, lambda: shuffled().repeat(), lambda: iter(shuffled().repeat())]
)
@pytest.mark.sampled(1)
def test_a_stream_never_trains_on_its_held_out_examples(sh, make):
    data, trained = streamed(make, 100, eval_examples=5)
    assert set(trained) == set(range(20)) - set(everything(data.heldout)["x"].ravel().tolist())


@pytest.mark.parametrize("make", [shuffled, lambda: shuffled().filter(bool)])
def test_a_grain_data_set_has_another_order_in_each_pass(sh, make):
    _, trained = streamed(make, 40)
    assert trained[:20] != trained[20:]
    assert sorted(trained[:20]) == sorted(trained[20:]) == list(range(20))


def test_a_streams_held_out_source_may_not_change(sh):
    data, _ = streamed(shuffled, 1, eval_source=Bound(lambda: [one(1)], {}, {}))
    other = Bound(lambda: [one(2)], {}, {})
    with pytest.raises(trainer.InputError, match="has changed"):
        streamed(shuffled, 1, DataRequest(schema=data.schema), eval_source=other)


@pytest.mark.slow
def test_the_items_of_a_list_are_pooled(sh):
    random = np.random.default_rng(0)
    seen = [random.choice(12, random.integers(0, 6), replace=False).tolist() for _ in range(600)]
    columns = {"seen": seen, "town": ["a", "b"] * 300, "y": [int(3 in items) for items in seen]}
    pyarrow.parquet.write_table(pa.table(columns), "t.parquet")
    data = {"kind": "table", "path": "t.parquet", "label": "y"}
    sh.recipe(
        data=data, model={"kind": "deepfm", "hidden": []}, run={"steps": 150, "batch_size": 64}
    )
    assert sh.json("run", "r.toml")["metrics"]["eval/accuracy"] > 0.98
    Path("new.csv").write_text('town,seen\na,"[11, 3, 5, 7, 9, 1]"\na,[11 5 7 9 1]\n')
    trained = trainer.load("runs/r")
    assert trained.predict("new.csv")["prediction"].tolist() == [1, 0]
    assert trained.predict({"town": "a", "seen": [5, 3]})["prediction"].tolist() == [1]
    assert sh.json("init", "t.parquet", "--label", "y")["columns"]["list"] == ["seen"]
