"""Augmentations keep labels with what they label."""

import colorsys
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import trainer
from trainer import DataSpec, InputError
from trainer.core.engine.assembly.components import BUILT_IN
from trainer.core.kits.vision import augment
from trainer.core.kits.vision.augment import crop, flip, mixup
from trainer.core.kits.vision.colors import color_jitter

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


KINDS = [crop, flip, mixup, augment.cutmix, augment.resized_crop, color_jitter]


def chained(changes, batch, spec):
    def apply(batch):
        for number, change in enumerate(changes):
            arguments = {"spec": spec} if "spec" in change.__annotations__ else {}
            arguments |= {"padding": 2} if change is crop else {}
            batch = change(batch, jax.random.key(number), **arguments)
        return batch

    return jax.device_get(jax.jit(apply)(batch))


def spec_of(batch, classes):
    example = {name: jax.ShapeDtypeStruct(a.shape[1:], a.dtype) for name, a in batch.items()}
    return DataSpec(example, classes, class_counts=[1] * classes)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.sampled(1)
def test_mixup_with_cutmix_gives_each_class_its_share_of_the_image(order):
    """Each class lights its own channel."""
    y = np.arange(30) % 3
    batch = {"x": np.tile(np.eye(3, dtype="f")[y, None, None], (1, 6, 6, 1)), "y": y}
    mixed = chained([mixup, augment.cutmix][::order], batch, spec_of(batch, 3))
    assert_allclose(mixed["y"], mixed["x"].mean(axis=(1, 2)), atol=1e-6)
    assert (mixed["y"].min(axis=1) > 0).any()


def pairs():
    """Those with the two that mix are the quick tests."""
    for pair in itertools.product(KINDS, repeat=2):
        is_quick = crop in pair and {mixup, augment.cutmix} & {*pair}
        name = "-".join(change.__name__ for change in pair)
        yield pytest.param(pair, id=name, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize("pair", list(pairs()))
@pytest.mark.sampled(1)
def test_every_pair_keeps_the_labels_of_pixels_with_them(pair):
    assert {kind.__name__ for kind in KINDS} == set(BUILT_IN["augment"])
    y = np.random.default_rng(0).integers(3, size=(40, 2, 2), dtype=np.int32)
    y = y.repeat(8, 1).repeat(8, 2)
    batch = {"x": np.eye(3, dtype="f")[y], "y": y}
    changed = chained(pair, batch, spec_of(batch, 3))
    shares = changed["y"] if changed["y"].ndim == 4 else np.eye(3)[changed["y"]]
    weight = changed.get("weight", np.ones(y.shape))
    assert_allclose(shares.sum(axis=-1)[weight > 0], 1, atol=1e-5)
    if color_jitter in pair or augment.resized_crop in pair:  # These blur the image alone.
        agrees = shares.argmax(axis=-1) == changed["x"].argmax(axis=-1)
        assert np.average(agrees, weights=weight) > 0.95
    else:
        assert_allclose(shares * weight[..., None], changed["x"], atol=1e-5)
    if pair[0] is crop and pair[1] is mixup:
        assert (shares.max(axis=-1) < 0.99).any(axis=(1, 2)).mean() > 0.3


@pytest.mark.parametrize("change", [flip, crop, augment.cutmix, augment.resized_crop])
def test_a_smaller_mask_moves_with_its_image(change):
    y = np.random.default_rng(0).integers(1, 3, (40, 2, 2), np.int32).repeat(8, 1).repeat(8, 2)
    batch = {"x": y.repeat(2, 1).repeat(2, 2).astype("f"), "y": y, "mask": y}
    changed = chained([change], batch, spec_of(batch, 3))
    assert_array_equal(changed["y"], changed["mask"])
    assert np.mean(changed["y"] != y) > 0.06
    assert np.mean(changed["y"] != changed["x"][:, ::2, ::2].round()) < (
        0.04 if change is not flip else 1e-9
    )
    with pytest.raises(InputError, match="cannot move 'y'"):
        chained([change], batch | {"y": y[:, :3]}, spec_of(batch, 3))


def test_mixup_blends_other_numbers_and_weights_and_refuses_ids():
    y = np.arange(30) % 3
    batch = {"x": np.eye(3, dtype="f")[y], "y": y, "weight": np.float32([1, 2, 5])[y]}
    mixed = applied(mixup, batch | {"more": 2 * batch["x"]}, spec=spec_of(batch, 3), alpha=2)
    assert_allclose(mixed["more"], 2 * mixed["x"], atol=1e-6)
    assert_allclose(mixed["y"] * mixed["weight"][:, None], mixed["x"] * [1, 2, 5], atol=1e-5)
    with pytest.raises(InputError, match="'ids'"):
        applied(mixup, batch | {"ids": y[:, None]}, spec=spec_of(batch, 3))


def test_colour_jitter_keeps_images_that_go_beyond_0_to_1():
    x = np.random.default_rng(0).normal(size=(2, 3, 3, 3)).astype("f")
    assert_allclose(color_jitter({"x": jax.device_put(x)}, KEY, 0, 0, 0)["x"], x, atol=1e-5)


@pytest.mark.slow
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
