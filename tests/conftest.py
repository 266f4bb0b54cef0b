"""Commands run in this process, on tiny models, and share one compilation cache."""

import builtins
import gc
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

# Set before JAX starts. Subprocesses inherit these, and so the cache too.
CACHE = Path(tempfile.gettempdir()) / f"trainer-tests-{os.getuid()}"
CACHE.mkdir(mode=0o700, exist_ok=True)
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(CACHE)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["HF_HUB_OFFLINE"] = "1"
# Compiling takes far longer than the tests' few steps, so it is told not to try hard.
USERS_FLAGS = os.environ.setdefault("TRAINER_TESTS_XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))
os.environ["XLA_FLAGS"] = (
    USERS_FLAGS
    + " --xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    + " --xla_gpu_deterministic_ops=true"
    # The older emitters compile in half the time. An unknown flag would abort the process.
    + " --xla_cpu_use_fusion_emitters=false" * version("jaxlib").startswith("0.10.")
)
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
gc.set_threshold(100_000, 50, 1000)  # What tracing makes lives on, so collecting finds little.

import jax  # noqa: E402
import lowering  # noqa: E402, F401
import numpy as np  # noqa: E402
import pytest  # noqa: E402
import tomli_w  # noqa: E402
import typer.main  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402
from safetensors.numpy import load_file  # noqa: E402
from typer.testing import CliRunner  # noqa: E402

from trainer.cli.app import app  # noqa: E402
from trainer.core.engine.protocols.hardware import Hardware  # noqa: E402

ROOT = Path(__file__).parents[1]
PLUGINS = ROOT / "tests/plugins.py"

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_configure(config):
    """The tests use the CPU on any machine, except with `-m gpu` or where JAX_PLATFORMS is set."""
    if config.option.markexpr != "gpu":
        jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
    if config.option.markexpr == "quality":  # These train for longer than they compile.
        os.environ["XLA_FLAGS"] = USERS_FLAGS


# Building the commands from their signatures takes longer than many of them take to run.
COMMAND = typer.main.get_command(app)
typer.testing._get_command = lambda app: COMMAND


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    taken = Counter()
    for item in items:
        if (sampled := item.get_closest_marker("sampled")) and not item.get_closest_marker("slow"):
            taken[item.function] += 1
            if taken[item.function] > sampled.args[0]:
                item.add_marker(pytest.mark.slow)


@dataclass
class Ended:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Shell:
    """A user in an empty folder."""

    def __call__(self, *arguments, status=0):
        result = CliRunner().invoke(app, [str(a) for a in arguments], catch_exceptions=False)
        assert status in (None, result.exit_code), result.stderr
        return Ended(result.exit_code, result.stdout, result.stderr)

    def json(self, *arguments, status=0):
        return self(*arguments, "--json", status=status).json

    def recipe(self, name="r.toml", **tables):
        """A tiny classifier of blobs.npz. A table's keys are merged in; None removes one."""
        random = np.random.default_rng(0)
        y = np.arange(100) % 3
        np.savez("blobs.npz", x=random.normal(size=(100, 4)) + 2 * np.eye(4)[y], y=y)
        np.savez("fresh.npz", x=random.normal(size=(100, 4)) + 2 * np.eye(4)[y], y=y)
        recipe = {
            "run": {"steps": 20, "batch_size": 8},
            "data": {"kind": "arrays", "path": "blobs.npz", "holdout": 0.2},
            "model": {"kind": "mlp", "hidden": [8]},
            "task": {"kind": "classification"},
            "optimizer": {"kind": "adam", "learning_rate": 0.02},
            "eval": {"batch_size": 20},  # All that is held out, so there is one size to compile.
            "log": {"every": 5},
        }
        for table, keys in tables.items():
            merged = {} if keys is None else recipe.get(table, {}) | keys
            recipe[table] = {key: value for key, value in merged.items() if value is not None}
        Path(name).write_text(tomli_w.dumps({k: v for k, v in recipe.items() if v}))
        return name

    def weights(self, run, *options):
        self("export", run, "--out", "export.safetensors", *options)
        return load_file("export.safetensors")

    def digest(self, run):
        return self.json("inspect", run)["digest"]

    def history(self, run):
        """The records of a run, without their timings."""
        lines = Path(run, "metrics.jsonl").read_text().splitlines()
        return [{k: v for k, v in json.loads(x).items() if "per_second" not in k} for x in lines]

    def contents(self, folder):
        return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}

    def plugin(self, name):
        return f"{PLUGINS}:{name}"

    def model(self, name, **arguments):
        return {"kind": self.plugin(name), "hidden": None, **arguments}


@pytest.fixture
def sh(tmp_path, monkeypatch, request):
    if not request.node.get_closest_marker("parity"):  # Each test has a cache of its own.
        monkeypatch.setattr("trainer.core.kits.pytorch.proof.check_model", lambda *given: None)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return Shell()


@pytest.fixture
def user(sh, users_environment):
    """As `sh`, but each command is a process that compiles as hard as a user's does."""

    class User(Shell):
        def __call__(self, *arguments, status=0):
            command = [sys.executable, "-m", "trainer", *map(str, arguments)]
            settings = users_environment | {"HF_HUB_OFFLINE": os.environ["HF_HUB_OFFLINE"]}
            result = subprocess.run(command, capture_output=True, text=True, env=settings)
            assert status in (None, result.returncode), result.stderr
            return Ended(result.returncode, result.stdout, result.stderr)

    return User()


@pytest.fixture
def online(monkeypatch):
    """Lets the test download models."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)


@pytest.fixture
def real_data():
    """Gives the path of a public file that docs/contributing.md lists, or skips the test."""

    def find(name):
        if not (folder := os.environ.get("TRAINER_TEST_DATA")):
            pytest.skip(f"TRAINER_TEST_DATA must name a folder that has {name}")
        return Path(ROOT, folder, name).resolve(strict=True)

    return find


@pytest.fixture
def seen():
    """What the plug-ins in plugins.py have noted since this test began."""
    notes = vars(builtins).setdefault("seen_by_plugins", [])
    notes.clear()
    return notes


@pytest.fixture
def gpu_programs(monkeypatch):
    """A function after which this CPU gets the programs of a GPU that has no cuDNN."""
    return lambda: monkeypatch.setattr(
        "trainer.core.engine.devices.sharding.hardware_of", lambda device: Hardware("gpu")
    )


@pytest.fixture
def cpu_as_any_gpu(monkeypatch):
    """`--on` compiles for this machine's device, so that it needs no CUDA plug-in."""
    monkeypatch.setattr(
        "trainer.core.engine.compile.gpus.GPU.devices", lambda gpu, count: jax.devices()
    )


@pytest.fixture
def users_environment():
    """For a process that compiles with the settings that users get."""
    ours = ("JAX_COMPILATION_CACHE_DIR", "JAX_DEFAULT_MATMUL_PRECISION")
    return {k: v for k, v in os.environ.items() if k not in ours} | {"XLA_FLAGS": USERS_FLAGS}
