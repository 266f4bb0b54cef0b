"""The shipped recipes, trained in full. docs/results.md has the figures behind these limits."""

import gzip
from pathlib import Path

import jax
import numpy as np
import pytest

import trainer
from trainer.config.recipe import SHIPPED
from trainer.recipes.diffusion import sample, sliced_wasserstein

pytestmark = pytest.mark.quality
once = pytest.mark.parametrize("seed", [0])


@pytest.fixture(params=range(3))
def seed(request):
    return request.param


@pytest.fixture
def train(user, seed):
    def trained(recipe, *keys, run="run"):
        return user(
            "run", recipe, "--dir", run, *(f"--set={k}" for k in (f"run.seed={seed}", *keys))
        )

    return trained


@pytest.fixture
def mnist(sh, real_data):
    """MNIST's 10,000 test images, which this also writes to mnist.npz."""
    x, y = (
        np.frombuffer(gzip.decompress(real_data(f"t10k-{name}-ubyte.gz").read_bytes())[at:], "u1")
        for name, at in (("images-idx3", 16), ("labels-idx1", 8))
    )
    np.savez("mnist.npz", x=x.reshape(-1, 28, 28), y=y.astype(int))
    return x.reshape(-1, 28, 28) / 255, y


def assert_are_digits(samples, mnist):
    """To a classifier that shares nothing with the generator but its data."""
    from sklearn.neural_network import MLPClassifier

    x, y = mnist[0].reshape(-1, 784), mnist[1]
    judge = MLPClassifier((256,), max_iter=30, random_state=0).fit(x[:8000], y[:8000])
    assert judge.score(x[8000:], y[8000:]) > 0.95
    chances = judge.predict_proba(np.reshape(samples, (-1, 784)))
    counts = np.bincount(chances.argmax(axis=1)[chances.max(axis=1) > 0.9], minlength=10)
    print(f"Samples that are digits: {counts.sum()} of {len(samples)}")
    assert counts.sum() > 0.65 * len(samples) and counts.all()


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.toml")))
def test_no_recipe_raises_an_alarm(train, real_data, online, name):
    reads_text = name in ("distill", "shakespeare", "shakespeare_fast")
    ended = train(name, *([f"data.path={real_data('tinyshakespeare.txt')}"] if reads_text else []))
    said = ended.out + ended.err
    has_patience = "patience" in (SHIPPED / f"{name}.toml").read_text()
    assert "Finished" in said or (has_patience and "Stopped early" in said)
    assert "spike" not in said and "Something is wrong" not in said


def test_diffusion_makes_digits_and_gains_from_its_average(user, train, mnist):
    train("diffusion", "data.path=mnist.npz")
    print(user("ema", "run", "--out", "best.safetensors").out)
    averaged, raw = (  # From other noise than that which chose the width.
        np.asarray(sample(trainer.load("run", w, "latest").model, jax.random.key(99), 1000))
        for w in (str(Path("best.safetensors").absolute()), "model")
    )
    distances = [sliced_wasserstein(images, mnist[0]) for images in (averaged, raw)]
    print(f"Distances, averaged and raw: {distances}")
    assert distances[0] < 0.03 and distances[0] < distances[1]
    assert_are_digits(averaged, mnist)


def test_the_gan_makes_digits(train, mnist):
    train("gan", "data.path=mnist.npz")
    assert_are_digits(trainer.load("run").model.generate(jax.random.key(99), 1000), mnist)


def test_byol_beats_its_untrained_encoder(user, train, mnist):
    train("byol", "data.path=mnist.npz")
    print(scores := user.json("eval", "run", "--step", "latest"))
    assert scores["neighbour_accuracy"] > scores["untrained_accuracy"] + 0.02


@pytest.mark.parametrize(
    ("recipe", "least"), [("cartpole", 475), ("ppo", 475), ("sac", -250), ("pendulum", -250)]
)
def test_an_agent_does_well_in_fresh_episodes(user, train, recipe, least):
    """Gymnasium counts CartPole as solved at 475."""
    train(recipe)
    print(recipe, scores := user.json("eval", "run", "--step", "best"))
    assert scores["return"] > least


def test_digits_are_recognized(user, train):
    train("digits")
    print(scores := user.json("eval", "run", "--step", "latest"))
    assert scores["accuracy"] > 0.97


@once
def test_images_are_recognized(user, train, mnist):
    train("images", "data.path=mnist.npz", "data.holdout=0.2")
    print(scores := user.json("eval", "run", "--step", "latest"))
    assert scores["accuracy"] > 0.98


@once
@pytest.mark.parametrize("recipe", ["shakespeare", "shakespeare_fast"])
def test_shakespeare_comes_near_nanogpts_published_loss(user, train, real_data, recipe):
    train(recipe, f"data.path={real_data('tinyshakespeare.txt')}")
    print(recipe, scores := user.json("eval", "run", "--step", "latest"))
    assert scores["loss"] < 1.88 + 0.05


@once
def test_a_reward_teaches_sorting(user, train):
    train("sorting")
    print(scores := user.json("eval", "run", "--step", "latest"))
    assert scores["reward"] > 0.95


def test_the_mean_teacher_helps(user, train):
    train("mean_teacher")
    train("mean_teacher", "task.consistency=0", run="alone")
    taught, alone = (user.json("eval", run)["accuracy"] for run in ("run", "alone"))
    print(f"Accuracy: {taught:.3f}, and {alone:.3f} without the teacher")
    assert taught > alone + 0.02
