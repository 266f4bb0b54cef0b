"""Augmentations keep labels with what they label."""

import colorsys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import trainer
from trainer import DataSpec, InputError
from trainer.core.data import augment
from trainer.core.data.augment import crop, flip, mixup
from trainer.core.data.colors import color_jitter

KEY = jax.random.key(0)
MASKS = np.random.default_rng(0).integers(1, 3, (16, 4, 4), np.int32)
PIXELS = {"x": MASKS[..., None].astype("f"), "y": MASKS}


def applied(change, batch, **arguments):
    return jax.device_get(jax.jit(lambda batch: change(batch, KEY, **arguments))(batch))


def test_the_labels_of_pixels_move_with_them_and_padding_is_not_trained_on():
    flipped = applied(flip, PIXELS)
    assert_array_equal(flipped["x"][..., 0], flipped["y"])
    assert (flipped["y"] != MASKS).any()
    cropped = applied(
        crop, PIXELS | {"weight": np.full(16, 2, "f")}, spec=DataSpec({}, 3), padding=2
    )
    assert_array_equal(cropped["x"][..., 0], cropped["y"])
    assert_array_equal(cropped["weight"], 2 * (cropped["y"] != 0))
    ignoring = applied(crop, PIXELS, spec=DataSpec({}, 3, ignored_label=255), padding=2)
    assert_array_equal(ignoring["y"], np.where(cropped["y"], cropped["y"], 255))


def test_mixup_blends_classes_and_not_their_numbers_nor_masked_rows_nor_tokens():
    mixed = applied(mixup, PIXELS, spec=DataSpec({}, 3, class_counts=[0, 1, 1]), alpha=2)
    assert_allclose(mixed["y"] @ [0, 1, 2], mixed["x"][..., 0], rtol=1e-6)
    assert_allclose(mixed["y"].sum(axis=-1), 1, rtol=1e-6)
    weight = np.float32(np.arange(16) % 2)
    rows = {"x": np.where(weight, 1, np.nan)[:, None], "y": np.arange(16) % 3, "weight": weight}
    assert_allclose(applied(mixup, rows, spec=DataSpec({}, 3), alpha=2)["x"][1::2], 1, rtol=1e-6)
    with pytest.raises(InputError, match="tokens"):
        applied(mixup, {"x": MASKS[0], "y": MASKS[1]}, spec=DataSpec({}, 3))


def test_cutmix_gives_each_label_its_share_of_the_pixels():
    batch = {"x": np.arange(6, dtype=np.uint8).repeat(35).reshape(6, 5, 7), "y": np.arange(6)}
    mixed = augment.cutmix(jax.device_put(batch), jax.random.key(0), trainer.DataSpec({}, 6))
    shares = [np.bincount(picture.ravel(), minlength=6) / 35 for picture in np.asarray(mixed["x"])]
    np.testing.assert_allclose(mixed["y"], shares, atol=1e-6)
    assert np.min(np.diag(shares)) < 1


def test_a_resized_crop_keeps_its_limits_and_moves_the_labels():
    ramps = np.stack(np.meshgrid(np.arange(40.0), np.arange(30.0)), axis=-1)
    batch = {"x": np.stack([ramps] * 50), "y": np.stack([ramps[..., 0].astype(int)] * 50)}
    cut = jax.device_get(augment.resized_crop(jax.device_put(batch), jax.random.key(0), 0.3))
    widths = cut["x"][:, 0, 20, 0] - cut["x"][:, 0, 19, 0]
    heights = cut["x"][:, 15, 0, 1] - cut["x"][:, 14, 0, 1]
    assert 0.3 <= (widths * heights).min() < 0.4 < 0.9 < (widths * heights).max() <= 1.001
    assert (np.abs(np.log(widths / heights)) < np.log(4 / 3) + 1e-3).all()
    assert np.abs(cut["y"] - cut["x"][..., 0]).max() <= 0.5


def test_colour_jitter_turns_only_the_hue_if_asked():
    pictures = np.random.default_rng(0).random((1, 3, 3, 3), np.float32)
    turned = color_jitter({"x": jax.device_put(pictures)}, jax.random.key(1), 0, 0, 0, 0.3)["x"]
    before, after = (
        np.array([colorsys.rgb_to_hsv(*pixel) for pixel in np.reshape(each, (-1, 3)).tolist()])
        for each in (pictures, turned)
    )
    np.testing.assert_allclose(after[:, 1:], before[:, 1:], atol=1e-5)
    turns = (after[:, 0] - before[:, 0] + 0.5) % 1 - 0.5
    assert np.ptp(turns) < 1e-4 < abs(turns[0]) <= 0.3
