"""Augmentations keep labels with what they label."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from trainer import DataSpec, InputError
from trainer.core.data.augment import crop, flip, mixup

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
