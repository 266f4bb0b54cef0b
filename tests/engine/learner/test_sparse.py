"""Row-sparse embedding training."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import trainer
from trainer.config.recipe import read_recipe
from trainer.core.engine.runs.launch import new_run
from trainer.core.engine.sparse.rows import Rows, merge_repeats, round_stochastically
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.checkpoint import Checkpoint
from trainer.core.engine.storage.store import Store

RANDOM = np.random.default_rng(3)
# Rows 0 and 1 and those from 24 on are never used, and -1 pads the lists.
IDS = np.where(RANDOM.random((40, 4)) < [0, 0.3, 0.3, 0.6], -1, RANDOM.integers(4, 24, (40, 4)))
Y = RANDOM.normal(size=(40, 3))


def bags(sh, rule, ids=IDS, model=(), optimizer=(), task="regression", **tables):
    np.savez("bags.npz", x=ids, y=Y[: len(ids)])
    groups = [{"match": "table", **rule}] if rule else []
    return sh.recipe(
        data={"path": "bags.npz", "holdout": 0, "shuffle": False},
        model=sh.model("Bags", **dict(model)),
        task={"kind": task},
        optimizer={"kind": "sgd", "learning_rate": 0.1, "groups": groups, **dict(optimizer)},
        **tables,
    )


def row_state(step):
    checkpoint = Checkpoint.open(Store(Path("runs/r/checkpoints")) / step)
    found = arrays.read(checkpoint, [name for name in checkpoint.arrays if "/rows/" in name])
    return next(iter(found.values()), None)


@pytest.mark.parametrize("rule", ["sgd", "adagrad", "adam"])
@pytest.mark.sampled(1)
def test_one_update_of_a_zero_row_gives_the_reference_values(sh, rule):
    extra = {"initial_g2sum": 0.2} if rule == "adagrad" else {}
    group = {"kind": f"sparse_{rule}", "bounds": [-10, 10], **extra}
    model, run = {"features": 10, "init_range": 0}, {"steps": 1, "batch_size": 1}
    sh("run", bags(sh, group, np.array([[5]]), model, task=sh.plugin("row_gradient"), run=run))
    g, table, state = np.arange(1, 11), sh.weights("runs/r")["embed/table"], row_state(1)
    assert_allclose(table[5], [-0.1] * 10 if rule == "adam" else -0.1 * g, rtol=1e-5)
    assert not np.delete(table, 5, axis=0).any()
    if rule == "sgd":
        assert state is None
    else:
        expected = [38.5] if rule == "adagrad" else [*0.1 * g, *0.001 * g**2, 0.81, 0.998001]
        assert_allclose(state[5], expected, rtol=1e-6)


@pytest.mark.parametrize(("rule", "parts"), [("sgd", 1), ("adagrad", 2), ("adam", 1), ("adam", 4)])
@pytest.mark.sampled(1)
def test_rules_match_numpy_over_repeated_and_absent_ids(sh, rule, parts, monkeypatch):
    monkeypatch.setattr("trainer.core.engine.sparse.optimizer._CPU_BLOCK", 7)
    group = {"kind": f"sparse_{rule}", "bounds": [-0.4, 0.4], "weight_decay": 0.1}
    optimizer = {"clip_norm": 1.5, "schedule": {"kind": "linear"}}
    sh("run", bags(sh, group, optimizer=optimizer, run={"microbatches": parts}), "--stop-at", 0)
    first, first_state = sh.weights("runs/r")["embed/table"], row_state(0)
    assert np.abs(first).max() == np.float32(0.4)
    sh("resume", "runs/r")

    w, scale = first.astype(float), 1.0
    squares, m, v, visits = np.zeros(30), np.zeros((30, 3)), np.zeros((30, 3)), np.zeros(30)
    for step in range(20):
        rows, rate = (8 * step + np.arange(8)) % 40, 0.1 * (1 - step / 20)
        uses = (IDS[rows, :, None] == np.arange(30)).sum(1) + 2 * (
            IDS[rows, :1] // 2 == np.arange(30)
        )
        error = 2 * (scale * uses @ w - Y[rows]) / 24
        g, g_scale = scale * uses.T @ error, (error * (uses @ w)).sum()
        clip = min(1, 1.5 / np.hypot(np.linalg.norm(g), g_scale))
        scale -= rate * clip * g_scale
        for r in np.flatnonzero(uses.any(axis=0)):
            direction = row = clip * g[r]
            if rule == "adagrad":
                direction = row * np.sqrt(3 / (3 + squares[r]))
                squares[r] += np.mean(row**2)
            if rule == "adam":
                visits[r] += 1
                m[r], v[r] = 0.9 * m[r] + 0.1 * row, 0.999 * v[r] + 0.001 * row**2
                bias = np.sqrt(1 - 0.999 ** visits[r]) / (1 - 0.9 ** visits[r])
                direction = bias * m[r] / (np.sqrt(v[r]) + 1e-8)
            w[r] = (w[r] - rate * (direction + 0.1 * w[r])).clip(-0.4, 0.4)
    table, unused = sh.weights("runs/r")["embed/table"], [0, 1, *range(24, 30)]
    assert_allclose(table, w, atol=5e-5)
    norm = np.hypot(np.linalg.norm(w), scale)
    assert sh.history("runs/r")[-1]["train/weight_norm"] == pytest.approx(norm, rel=1e-4)
    assert_array_equal(table[unused], first[unused])
    if first_state is not None:
        assert_array_equal(row_state(20)[unused], first_state[unused])


def test_small_updates_add_up_in_a_bfloat16_table(sh):
    """Each is a twentieth of the gap between 1 and the number below it."""
    Path("short.py").write_text(
        "import jax.numpy as jnp, trainer\n"
        "from flax import nnx\n"
        "def table(rngs):\n"
        "    embed = trainer.SparseEmbed(3, 2000, rngs=rngs)\n"
        "    embed.table = nnx.Param(jnp.ones((3, 2000), jnp.bfloat16))\n"
        "    return embed\n"
        "def loss(model, batch):\n"
        "    return jnp.float32(model(batch['x'][:, 0])).sum(axis=1)\n"
    )
    bags(sh, {"kind": "sparse_sgd"}, np.ones((8, 1), int), task="short.py:loss")
    keys = 'model={kind="short.py:table"}', "optimizer.learning_rate=2e-4"
    for run, stop in (("whole", 20), ("parts", 7)):
        sh("run", "r.toml", *(f"--set={key}" for key in keys), "--dir", run, "--stop-at", stop)
    sh("resume", "parts")
    assert sh.digest("parts") == sh.digest("whole")
    table = sh.weights("whole")["table"].astype(float)
    assert 1 - table[1].mean() == pytest.approx(20 * 2e-4, rel=0.1)
    assert (table[[0, 2]] == 1).all()


@pytest.mark.parametrize(("dtype", "gap"), [("bfloat16", 2**-7), ("float16", 2**-10)])
def test_rounding_picks_a_neighbour_in_proportion_to_its_nearness(dtype, gap):
    values = np.float32([1 + gap / 4, -1 - gap / 4, 0, 1, np.inf, np.nan])
    rounded = round_stochastically(jnp.tile(values, (4000, 1)), dtype, jax.random.key(0))
    rounded = np.asarray(rounded, float)
    assert set(np.abs(rounded[:, :2]).ravel()) == {1, 1 + gap}
    assert_allclose(rounded.mean(axis=0), values, atol=gap / 30)
    assert_array_equal(rounded[:, 2:], np.tile(values[2:], (4000, 1)))


def test_sparse_sgd_matches_dense_sgd(sh):
    for kind in ("sparse_sgd", "sgd"):
        sh("run", bags(sh, {"kind": kind}), "--dir", kind)
    assert_allclose(*(sh.weights(k)["embed/table"] for k in ("sparse_sgd", "sgd")), atol=1e-6)
    norms = ([v for r in sh.history(k) for v in r.values()] for k in ("sparse_sgd", "sgd"))
    assert_allclose(*norms, rtol=1e-4)


@pytest.mark.parametrize(
    ("how", "group"), [("", "main_tables (sparse_adam)"), ("tie", "main (sgd)")]
)
def test_a_table_defaults_to_sparse_adam_unless_it_is_tied(sh, how, group):
    plan = sh.json("run", bags(sh, None, model={"how": how}), "--dry-run")
    assert plan["parameters"][0]["group"] == group


@pytest.mark.parametrize(("how", "words"), [("read", "no gradient"), ("vmap", "inside vmap")])
def test_a_use_that_would_lose_its_gradient_is_refused(sh, how, words):
    assert words in sh("run", bags(sh, None, model={"how": how}), status=2).err


@pytest.mark.parametrize("stray", [30, -2])
@pytest.mark.sampled(1)
def test_an_id_outside_the_table_is_reported(sh, stray):
    ids = IDS.copy()
    ids[17, 2] = stray
    err = sh("run", bags(sh, None, ids, run={"on_nonfinite": "skip"}), status=1).err
    assert f"At step 3: The id {stray} is outside embed/table" in err
    with pytest.raises(IndexError, match=f"id {stray} is outside"):
        trainer.SparseEmbed(30, 2, rngs=nnx.Rngs(0))(np.array([1, stray]))


def test_the_compiled_step_has_no_temporary_the_size_of_the_table(sh):
    targets = {
        "ema": {"kind": "ema"},
        "live": {"kind": "ema", "exclude": ["table"]},
        "rare": {"kind": "ema", "every": 100},
        "old": {"kind": "periodic", "every": 100},
    }
    recipe = bags(
        sh,
        {"kind": "sparse_adam", "bounds": [-1, 1], "weight_decay": 0.1},
        model={"rows": 4_000_000},
        optimizer={"clip_norm": 1.0, "schedule": {"kind": "cosine", "warmup_steps": 2}},
        run={"microbatches": 2, "on_nonfinite": "skip"},
        targets=targets,
        task=sh.plugin("distil"),
    )
    plan = new_run(read_recipe(Path(recipe)))[0]
    compiled = plan.programs.compile(plan.programs.steps.programs[0])
    assert compiled.memory_analysis().temp_size_in_bytes < 4_000_000 / 4


def test_a_lazy_average_equals_the_dense_one_and_resumes_exactly(sh):
    targets = {
        "ema": {"kind": "ema", "decay": 0.8, "final_decay": 0.95, "warmup": True},
        "rare": {"kind": "ema", "decay": 0.5, "every": 3},
        "power": {"kind": "power", "width": 0.2},
    }
    for kind in ("sgd", "sparse_sgd"):  # The loss reads the first average.
        sh(
            "run",
            bags(sh, {"kind": kind}, task=sh.plugin("distil"), targets=targets),
            "--dir",
            kind,
        )
    assert (
        "targets/ema/embed/table/gaps"
        in Checkpoint.open(Store(Path("sparse_sgd/checkpoints/20"))).arrays
    )
    for name in ("model", *targets):
        dense, lazy = (
            sh.weights(run, "--weights", name)["embed/table"] for run in ("sgd", "sparse_sgd")
        )
        assert_allclose(lazy, dense, atol=2e-6)
    sh("run", "r.toml", "--stop-at", 7)
    sh("resume", "runs/r")
    assert sh.digest("runs/r") == sh.digest("sparse_sgd")


def test_an_ema_over_a_large_dense_table_warns_with_its_remedies(sh):
    recipe = bags(sh, {"kind": "sgd"}, model={"rows": 10**6}, targets={"ema": {"kind": "ema"}})
    err = sh("run", recipe, "--dry-run").err
    assert all(words in err for words in ("11.4 MiB", "every =", "exclude ="))


@given(st.lists(st.integers(0, 2**31 - 2) | st.integers(0, 5), min_size=40, max_size=40))
def test_merging_sums_each_id_once(ids):
    values = np.arange(40, dtype=np.float32)[:, None]
    merged = jax.jit(merge_repeats, static_argnums=(1, 2))(
        Rows(np.int32(ids), values), 2**30, "cpu"
    )
    expected = {i: values[np.array(ids) == i].sum() for i in ids if i < 2**30}
    found = zip(merged.ids.tolist(), np.ravel(merged.values), strict=True)
    assert list(found) == [*expected.items(), *[(2**31 - 1, 0)] * (40 - len(expected))]


def test_a_factorization_machine_is_its_formula(sh):
    ids = RANDOM.integers(0, 5, (40, 3))
    np.savez("ratings.npz", ids=ids, y=Y[:, 0])
    model = {"kind": "deepfm", "hidden": [], "embedding_dim": 2, "init_range": 0.5}
    sh("run", sh.recipe(data={"path": "ratings.npz"}, model=model, task={"kind": "regression"}))
    weights = sh.weights("runs/r")
    rows = weights["embedding/table"][ids + np.array([0, 5, 10])]
    pairs = sum((rows[:, i, :2] * rows[:, j, :2]).sum(1) for i, j in ((0, 1), (0, 2), (1, 2)))
    predicted = trainer.load("runs/r").predict({"ids": ids})["prediction"]
    assert_allclose(predicted, weights["bias"] + rows[:, :, 2].sum(1) + pairs, atol=1e-5)
    assert json.loads(Path("runs/r/data.json").read_text())["spec"]["vocabularies"]["2"] == 5
