"""The step as a GPU gets it: lowered for CUDA, and run here to compare with the CPU's own."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

from trainer.config.recipe import find_recipe, read_recipe
from trainer.core.engine.compile.lowering import lowered
from trainer.core.engine.devices import peaks, utilization
from trainer.core.engine.protocols.hardware import Hardware
from trainer.core.engine.runs.launch import new_run
from trainer.core.kits.language.tasks.language import token_losses

TARGETS = {"slow": {"kind": "periodic", "every": 3}, "ema": {"kind": "ema", "every": 2}}
GPT = {"data.path": "text.txt", "model.layers": 1, "model.width": 8, "model.context": 8}
pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="stands in for a GPU")


def plan_of(name, overrides):
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 50)
    return new_run(read_recipe(find_recipe(name), overrides))[0]


def loops_and_branches(traced):
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    return [len(re.findall(rf"stablehlo\.({names})\b", text)) for names in ("while", "case|if")]


@pytest.mark.parametrize(
    ("name", "overrides", "loops"),
    [
        ("digits", {"model.hidden": [1024, 1024], "run.on_nonfinite": "skip"}, 0),
        ("clicks", {"targets": TARGETS, "run.on_nonfinite": "skip"}, 0),
        ("shakespeare", GPT | {"run.precision": "bfloat16"}, 0),
        ("gan", {"losses.1.every": 5}, 1),  # To run the second loss each time would cost more.
    ],
)
@pytest.mark.sampled(1)
def test_a_gpu_never_asks_the_host_which_way_to_go(sh, gpu_programs, name, overrides, loops):
    gpu_programs()
    steps = plan_of(name, overrides).programs.steps
    assert loops_and_branches(steps.traced) == [loops, 0]
    # The one more is the scan over the steps, whose length is a constant.
    assert loops_and_branches(steps.trace(9, False)) == [loops + 1, 0]


@pytest.mark.slow
def test_a_gpus_programs_train_as_the_cpus_does_and_resume_exactly(sh, gpu_programs):
    random = np.random.default_rng(0)
    np.savez("ids.npz", ids=random.integers(0, 9, (200, 2)), y=random.integers(0, 2, 200))
    sh.recipe(
        run={"steps": 40, "on_nonfinite": "skip"},
        data={"path": "ids.npz", "holdout": 0},
        model={"kind": "deepfm", "embedding_dim": 3},
        targets=TARGETS,
    )
    sh("run", "r.toml", "--dir", "cpu")
    gpu_programs()
    sh("run", "r.toml", "--dir", "gpu")
    for ours, theirs in zip(sh.history("gpu"), sh.history("cpu"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
    for target in TARGETS:
        for name, array in sh.weights("cpu", "--weights", target).items():
            assert_allclose(sh.weights("gpu", "--weights", target)[name], array, atol=1e-5)
    exact = "run", "r.toml", "--set", "devices.deterministic=true", "--resume", "--dir"
    for words in (["whole"], ["parts", "--stop-at", 13], ["parts"]):
        sh(*exact, *words)
    assert sh.digest("parts") == sh.digest("whole")
    sh(*exact, "often", "--set", "log.every=1")
    assert sh.digest("often") == sh.digest("whole")


def test_on_a_gpu_an_unlogged_step_measures_no_norm_and_logging_changes_no_bit(sh, gpu_programs):
    gpu_programs()
    quiet, logged = (p.as_text() for p in plan_of(sh.recipe(), {}).programs.steps.programs)
    assert ("sum_of_squares" in quiet, "sum_of_squares" in logged) == (False, True)
    for every in (1, 7):
        sh("run", "r.toml", "--dir", every, "--set", f"log.every={every}")
    assert sh.digest("1") == sh.digest("7")


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("shakespeare", GPT),
        ("shakespeare", GPT | {"lora.match": "attention/|mlp/"}),
        ("shakespeare_fast", GPT | {"model.heads": 2}),
        ("penguins", {}),
        ("clicks", {}),
        ("images", {}),
    ],
)
@pytest.mark.sampled(1)
def test_a_bfloat16_model_has_no_float32_product(sh, gpu_programs, name, overrides):
    gpu_programs()
    # Muon's own products are the optimizer's, and exact.
    adam = {"optimizer": {}, "run.precision": "bfloat16"}
    plan = plan_of(name, overrides | adam)
    for traced in (plan.programs.steps.traced, *plan.programs.trace_evaluations()):
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).* : \((.*?)\) ->", text)
        assert products
        assert [inputs for inputs in products if re.search(r"\dx\d+xf32", inputs)] == []


def test_short_logits_are_never_kept_in_float32_and_give_the_exact_loss():
    logits = jax.random.normal(jax.random.key(0), (5, 7, 300), jnp.bfloat16)
    labels = np.arange(35).reshape(5, 7)
    losses, backward = jax.vjp(lambda logits: token_losses(logits, labels), logits)
    assert {a.dtype.name for a in jax.tree.leaves(backward) if a.size >= logits.size} == {
        "bfloat16"
    }
    exact = log_softmax(np.asarray(logits, float), axis=-1)
    assert_allclose(losses, -np.take_along_axis(exact, labels[..., None], -1)[..., 0], rtol=1e-6)
    (gradient,) = backward(jnp.ones((5, 7)))
    assert_allclose(np.asarray(gradient, float), np.exp(exact) - np.eye(300)[labels], rtol=0.01)


@pytest.mark.parametrize("more", [{}, {"run.microbatches": 3}, {"model.remat": True}])
@pytest.mark.sampled(1)
def test_operations_are_counted_as_the_usual_formula_does(sh, more):
    layers, width, context, vocabulary, tokens = 1, 8, 8, 28, 12 * 8
    usual = 6 * (12 * layers * width**2 + vocabulary * width) + 12 * layers * context * width
    counted = utilization.operations(plan_of("shakespeare", GPT | more).programs.steps.traced.jaxpr)
    assert counted == pytest.approx(usual * tokens, rel=0.1 if "model.remat" in more else 0.03)


def test_the_log_shows_utilization_and_memory_where_the_device_tells(sh, monkeypatch):
    monkeypatch.setitem(peaks.TERAFLOPS, "cpu", 1e-4)
    statistics = {"peak_bytes_in_use": 3 * 2**30}
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda device: statistics)
    ended = sh("run", sh.recipe(), "--json")
    assert re.search(r"MFU \d+%  peak 3.0 GiB", ended.err)
    metrics, operations = ended.json["metrics"], 2 * (2 * 4 * 8 + 3 * 8 * 3)
    speed = metrics["train/examples_per_second"]
    assert metrics["train/mfu"] == pytest.approx(operations * speed / 1e8, rel=0.2)


@pytest.mark.parametrize("groups", [1, 2])
def test_convolutions_in_a_loop_are_lowered_with_channels_last_and_stay_right(groups):
    def descend(pair):
        def size(pair):
            return (
                jax.lax.conv_general_dilated(*pair, (2, 1), "SAME", feature_group_count=groups) ** 2
            ).sum()

        return jax.tree.map(lambda a, g: a - 1e-3 * g, pair, jax.grad(size)(pair))

    random = np.random.default_rng(0)
    pair = random.random((3, 4, 7, 5), "f"), random.random((6, 4 // groups, 3, 2), "f")
    program = lowered(
        jax.jit(lambda p: jax.lax.fori_loop(0, 1, lambda _, p: descend(p), p)).trace(pair),
        Hardware(),
        True,
    )
    assert set(re.findall(r"dim_numbers = (\S+ \S+ \S+ \S+)", program.as_text())) == {
        "[b, 0, 1, f]x[0,"
    }
    for ours, theirs in zip(program.compile()(pair), descend(pair), strict=True):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
