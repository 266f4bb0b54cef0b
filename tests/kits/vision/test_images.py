"""Folders of pictures, and augmentation."""

from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import trainer
from trainer.core.kits.vision import augment
from trainer.core.kits.vision.decoding import decode

PIXELS = np.arange(4 * 6, dtype=np.uint8).reshape(4, 6) * 10


def test_a_picture_is_the_same_however_it_was_saved(tmp_path):
    grey, exif = Image.fromarray(PIXELS), Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    forms = {
        "grey.png": (grey, {}),
        "colour.bmp": (grey.convert("RGB"), {}),
        "palette.gif": (grey.convert("P"), {}),
        "opaque.png": (grey.convert("RGBA"), {}),
        "deep.png": (Image.fromarray(PIXELS.astype(np.uint16) * 257), {}),
        "cmyk.tiff": (grey.convert("CMYK"), {}),
        "turned.jpg": (Image.fromarray(np.rot90(PIXELS)), {"exif": exif, "quality": 100}),
    }
    for name, (image, options) in forms.items():
        image.save(tmp_path / name, **options)
        assert (
            np.abs(decode(tmp_path / name, 4, 6, 3) - PIXELS[..., None].astype(int)).max() <= 1
        ), name
    Image.new("RGBA", (9, 9), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    assert (decode(tmp_path / "clear.png", 4, 6, 1) == 255).all()


def write_folder():
    random = np.random.default_rng(0)
    for number in range(50):
        name, level = ("dark", 0) if number % 2 else ("light", 150)
        Path("pictures", name).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(level, level + 100, (8 + number % 3, 8, 3), np.uint8)
        Image.fromarray(pixels).save(f"pictures/{name}/{number}.{'PNG' if number % 3 else 'jpg'}")
    for junk in ("dark/Thumbs.db", "dark/._1.PNG"):
        Path("pictures", junk).write_text("junk")


def test_a_folder_trains_and_predicts_by_class_name_and_a_broken_file_is_named(sh):
    write_folder()
    sh.recipe(run={"steps": 40}, data={"kind": None, "path": "pictures", "size": [4, 4]})
    assert "Thumbs.db" in sh("run", "r.toml", "--stop-at", 39).err
    sh("predict", "runs/r", "pictures/light", "--out", "p.csv")
    header, *rows = (line.split(",") for line in Path("p.csv").read_text().splitlines())
    assert header == ["file", "prediction", "probability_dark", "probability_light"]
    assert [row[1] for row in rows] == ["light"] * 25
    assert trainer.load("runs/r").predict(["pictures/dark/1.PNG"])["prediction"] == ["dark"]
    assert sh.json("eval", "runs/r", "--data", "pictures")["examples"] == 50

    whole = Path("pictures/dark/1.PNG").read_bytes()
    Path("pictures/dark/1.PNG").write_bytes(whole[:100])
    assert "has changed" in sh("resume", "runs/r", status=2).err
    assert "dark/1.PNG cannot be decoded" in sh("run", "r.toml", "--dir", "none", status=2).err
    Path("pictures/dark/1.PNG").write_text("<html>")
    assert "dark/1.PNG cannot be read" in sh("run", "r.toml", "--dir", "none", status=2).err
    assert not Path("none").exists()


@pytest.mark.slow
def test_crop_flip_and_mixup_do_what_they_say():
    batch, key = {"x": np.tile(PIXELS + 1, (200, 1, 1)), "y": np.arange(200) % 2}, jax.random.key(0)
    padded = np.pad(PIXELS + 1, 1)
    windows = {padded[i : i + 4, j : j + 6].tobytes() for i in range(3) for j in range(3)}
    assert {x.tobytes() for x in np.asarray(augment.crop(batch, key, 1)["x"])} == windows
    both = {(PIXELS + 1).tobytes(), (PIXELS + 1)[:, ::-1].tobytes()}
    assert {x.tobytes() for x in np.asarray(augment.flip(batch, key)["x"])} == both
    batch["x"] = batch["y"][:, None] * np.ones(3, "f")
    mixed = augment.mixup(batch, key, trainer.DataSpec({}, 2), alpha=1.0)
    np.testing.assert_allclose(mixed["x"][:, 0], mixed["y"][:, 1], atol=1e-6)
    np.testing.assert_allclose(mixed["y"].sum(axis=1), 1, atol=1e-6)
    assert 0.4 < np.mean(mixed["y"].min(axis=1) > 1e-4) < 0.6


@pytest.mark.slow
def test_augmentation_changes_only_training_batches(sh):
    Path("aug.py").write_text("def scale(batch, key, by): return batch | {'x': by * batch['x']}")
    sh.recipe(optimizer={"learning_rate": 0.0})
    sh("run", "r.toml", "--dir", "plain")
    sh("run", "r.toml", "--set", "augment=[{kind='mixup'}, {kind='aug.py:scale', by=0}]")
    last = sh.history("runs/r")[-1]
    assert last["train/loss"] == pytest.approx(np.log(3))
    assert last["eval/loss"] == sh.history("plain")[-1]["eval/loss"]
    assert (
        "needs images"
        in sh("run", "r.toml", "--dry-run", "--set", "augment=[{kind='flip'}]", status=2).err
    )
