"""Models that run without trainer, against `predict` on other rows than the export's own check."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import trainer
from trainer.config.errors import InputError, RunError
from trainer.core.tools.export.comparison import Expected
from trainer.core.tools.export.onnx_file import write_onnx
from trainer.core.tools.export.program import Program

OWN = """
import jax, trainer
def draw(model, key, count, steps=2, scale=1.0):
    noise = scale * jax.random.normal(key, (count, 4))
    return model(jax.lax.fori_loop(0, steps, lambda step, x: x / 2 + step, noise))
def look(model, key, size=2):
    return {"picture": trainer.Image(jax.random.uniform(key, (size, size + 4))), "size": size}
"""


def by_onnx(inputs):
    session = onnxruntime.InferenceSession("m.onnx")
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def both(sh, inputs, *options):
    sh("export", "runs/r", "--format", "onnx", "--out", "m.onnx", *options)
    sh("export", "runs/r", "--format", "jax", "--out", "m", *options)
    return by_onnx(inputs), runpy.run_path("m/model.py")["predict"](inputs)


@pytest.mark.parametrize(("kind", "label"), [("tabular", "class"), ("mlp", "price")])
@pytest.mark.slow
def test_a_table_goes_in_by_name(sh, kind, label):
    rows = [
        f"{-1 if n % 9 == 0 else n / 7},{['red', 'NA', 'TRUE', 3][n % 4]},{n * 9},{'ab'[n % 2]}"
        for n in range(60)
    ]
    Path("t.csv").write_text("\n".join(["size,colour,price,class", *rows]))
    other = {"class", "price"} - {label}
    data = {"kind": "table", "path": "t.csv", "label": label, "drop": [*other], "missing": [-1]}
    task = {"kind": "regression" if label == "price" else "classification"}
    model = {"kind": kind, "hidden": None}
    sh(
        "run",
        sh.recipe(data=data | {"scaling": "robust"}, model=model, task=task, run={"steps": 2}),
    )
    inputs = {
        "size": np.array([0.5, np.nan, -1, 7, 2, 3], np.float32),
        "colour": np.array(["red", "NA", "True", "3.0", "new", ""], object),
    }
    expected = trainer.load("runs/r").predict(inputs)
    for outputs in both(sh, inputs):
        if label == "price":
            assert_allclose(outputs["prediction"], expected["prediction"], rtol=1e-5)
        else:
            assert_array_equal(outputs["prediction"], expected["prediction"])
            assert_allclose(outputs["probabilities"][:, 1], expected["probability_b"], atol=1e-5)


@pytest.mark.slow
def test_pictures_go_in_as_bytes_with_the_chosen_weights(sh):
    pictures = np.random.default_rng(0).integers(256, size=(30, 8, 8, 3), dtype=np.uint8)
    np.savez("p.npz", x=pictures, y=np.arange(30) % 3)
    model = {"kind": "cnn", "hidden": None}
    sh("run", sh.recipe(data={"path": "p.npz"}, model=model, targets={"ema": {"kind": "ema"}}))
    expected = trainer.load("runs/r", "ema").predict(pictures)["probability_2"]
    for outputs in both(sh, {"x": pictures}, "--weights", "ema"):
        assert_allclose(outputs["probabilities"][:, 2], expected, atol=1e-5)
    code = "import sys; sys.modules['trainer'] = None; import model"
    code += "; model.predict(x=[[[[0] * 3] * 8] * 8])"
    subprocess.run([sys.executable, "-c", code], cwd="m", check=True)


def test_a_hashed_column_is_refused_by_name_and_nothing_is_left(sh):
    Path("t.csv").write_text("user,y\n" + "".join(f"u{n},{n % 2}\n" for n in range(30)))
    data = {"kind": "table", "path": "t.csv", "label": "y", "hashed": {"user": 8}}
    sh("run", sh.recipe(data=data, run={"steps": 1}))
    assert (
        "'user' is hashed" in sh("export", "runs/r", "--format", "jax", "--out", "m", status=2).err
    )
    assert not Path("m").exists()


@pytest.mark.slow
def test_a_sampler_and_a_hook_of_a_finished_run(sh):
    Path("own.py").write_text(OWN)
    sh("run", sh.recipe(eval={"hooks": [{"kind": "own.py:look"}]}, run={"steps": 2}))
    options = "--function", "draw", "--set", "steps=3"
    sh("export", "runs/r", "--format", "jax", "--out", "m", *options)
    sh("export", "runs/r", "--format", "onnx", "--out", "m.onnx", *options)
    key = jax.random.key(7)
    expected = runpy.run_path("own.py")["draw"](trainer.load("runs/r").model, key, 1, 3)
    drawn = runpy.run_path("m/model.py")["predict"](seed=[8, 7])["output"]
    assert_allclose(drawn[1:], expected, atol=1e-5)
    noise = np.asarray(jax.random.normal(key, (1, 4)))
    assert_allclose(by_onnx({"normal_0": noise})["output"], expected, atol=1e-5)

    for seed in (0, 1):
        sh("sample", "runs/r", "--hook", 0, "--set", "size=5", "--seed", seed, "--out", seed)
    assert json.loads(Path("0/numbers.json").read_text()) == {"size": 5}
    assert Path("0/picture.png").read_bytes() != Path("1/picture.png").read_bytes()
    assert (
        "'size'"
        in sh("sample", "runs/r", "--hook", 0, "--set", "sise=5", "--out", "o", status=2).err
    )


KERNEL = np.arange(2 * 2 * 3 * 2, dtype=np.float32).reshape(2, 2, 3, 2) / 9
OPERATIONS = {
    "attention": lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True),
    "activations": lambda x: jax.nn.gelu(x, False) + jax.nn.softplus(x) + jax.nn.elu(-x) % 0.3,
    "transposed": lambda x: jax.lax.conv_transpose(x[None], KERNEL, (2, 2), "SAME"),
    "pooling": lambda x: jax.lax.reduce_window(x, 0.0, jax.lax.add, (2, 3, 1), (2, 1, 1), "SAME"),
    "indexing": lambda x: jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1)[::-1, :, [2, 0]],
    "filled": lambda x: jnp.take(jnp.arange(5.0), (9 * x).astype(int), fill_value=-1),
    "scan": lambda x: jax.lax.scan(lambda c, row: (c + row, c * row), x[0], x, reverse=True)[1],
    "shapes": lambda x: jnp.tile(jnp.stack(jnp.split(jnp.pad(x, 1).cumsum(1), 2)), (1, 2, 1, 1)),
    "fixed draws": lambda x: jax.random.uniform(jax.random.key(1), x.shape, minval=-5, maxval=x),
    "resize": lambda x: jax.image.resize(x, (8, 6, 3), "bilinear"),
}


def program_of(operation, error=0.0):
    x = np.random.default_rng(0).random((3, 4, 4, 3), np.float32)
    expected = {"output": np.asarray(jax.vmap(operation)(x)) + error}
    return Program(
        lambda _, one: {"output": operation(one["x"])}, {}, {"x": x}, {}, (), Expected(expected)
    )


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_in_onnx(tmp_path, name):
    assert write_onnx(program_of(OPERATIONS[name]), tmp_path / "m.onnx", {})[0] < 1e-5


def test_an_unknown_operation_and_a_wrong_result_are_refused(tmp_path):
    with pytest.raises(InputError, match="'sort'"):
        write_onnx(program_of(jnp.sort), tmp_path / "m.onnx", {})
    with pytest.raises(RunError, match="differs from the model"):
        write_onnx(program_of(jnp.sin, 0.01), tmp_path / "m.onnx", {})
