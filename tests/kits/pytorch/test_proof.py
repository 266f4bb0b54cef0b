"""A launch compares the model with eager PyTorch's, and refuses one with a planted fault."""

from pathlib import Path

import jax
import numpy as np
import pytest

import trainer
from trainer.config.validation import validate
from trainer.core.engine.runs.launch import new_run

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
import modules  # noqa: E402
from tiny import published, texts  # noqa: E402

from trainer.core.kits.pytorch import aten_rules, comparison, operations, subwords  # noqa: E402


def launch(kind="transformers", **data):
    Path("t.txt").write_text(" ".join(texts(20)))
    data = data or {"path": "t.txt", "context": 8}
    data["path"] = str(Path(data["path"]).absolute())
    model = {"kind": kind, "pretrained": str(Path("base").absolute())}
    task = {"kind": "classification" if "label" in data else "language"}
    return new_run(validate({"run": {"steps": 1}, "data": data, "model": model, "task": task}))


@pytest.mark.parametrize("largest", [2**27, 0], ids=["whole", "by blocks"])
def test_a_wrong_operation_is_named_and_a_success_is_kept(sh, monkeypatch, largest):
    monkeypatch.setattr(comparison, "_LARGEST_WHOLE", largest)
    published("llama", "AutoModelForCausalLM", num_hidden_layers=1)
    with monkeypatch.context() as planted:
        planted.setitem(aten_rules.RULES, torch.ops.aten.silu, jax.nn.relu)
        with pytest.raises(trainer.InputError, match=r"model\.layers\.0\.mlp\.act_fn .*output"):
            launch()
    launch()
    monkeypatch.setattr(comparison.Reference, "prove", lambda *given: pytest.fail("Proved again."))
    launch()


def test_a_wrong_gradient_in_a_users_module_is_named(sh, monkeypatch):
    right = operations.linear

    def linear(input, weight, bias=None):
        return right(input, weight, jax.lax.stop_gradient(bias) if len(weight) == 3 else bias)

    sh.recipe(model={"kind": f"{modules.__file__}:Noisy", "hidden": None}, run={"steps": 1})
    with monkeypatch.context() as planted:
        planted.setitem(operations.OWN, torch.nn.functional.linear, linear)
        said = sh("run", "r.toml", status=2).err
    assert "head (Linear)" in said
    assert "gradient" in said
    assert not Path("runs/r").exists()
    sh("run", "r.toml")


def test_a_module_that_draws_from_pythons_random_numbers_is_refused(sh):
    Path("net.py").write_text(
        "import random, torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(4, 3)\n"
        "    def forward(self, x): return super().forward(x) * (random.random() > 1e-6)\n"
    )
    sh.recipe(model={"kind": "net.py:Net", "hidden": None}, run={"steps": 1})
    assert "one draw for the whole run" in sh("run", "r.toml", status=2).err


@pytest.mark.parametrize("zero", ["0", "torch.zeros(())", "torch.nn.Buffer(torch.zeros(()))"])
def test_a_module_counts_its_steps_in_a_buffer_or_is_refused(sh, zero):
    Path("net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        f"    def __init__(self): super().__init__(4, 3); self.steps = {zero}\n"
        "    def forward(self, x):\n"
        "        self.steps += 1\n"
        "        self.size = x.detach().norm()\n"
        "        return super().forward(x) * (self.steps > 2)\n"
    )
    sh.recipe(model={"kind": "net.py:Net", "hidden": None}, run={"steps": 3}, log={"every": 1})
    if "Buffer" not in zero:
        assert "attribute steps changes" in sh("run", "r.toml", status=2).err
        return
    sh("run", "r.toml")
    is_uniform = [r["train/loss"] == pytest.approx(np.log(3)) for r in sh.history("runs/r")]
    assert is_uniform == [True, True, False]


@pytest.mark.parametrize(
    ("state", "steps"),
    [
        ("{'n': 0}", "['n']"),
        ("[types.SimpleNamespace(inner=types.SimpleNamespace(n=0))]", "[0].inner.n"),
        ("torch.zeros(1).numpy()", "[0]"),
    ],
)
def test_a_count_inside_an_attribute_is_refused_too(sh, state, steps):
    Path("net.py").write_text(
        "import torch, types\n"
        "class Net(torch.nn.Linear):\n"
        f"    def __init__(self): super().__init__(4, 3); self.state = {state}\n"
        "    def forward(self, x):\n"
        f"        self.state{steps} += 1\n"
        f"        return super().forward(x) * (self.state{steps} > 2)\n"
    )
    sh.recipe(model={"kind": "net.py:Net", "hidden": None})
    assert "changes with each call" in sh("run", "r.toml", status=2).err


def test_a_language_model_that_sees_its_labels_is_refused(sh):
    published("bert", "AutoModelForMaskedLM", num_hidden_layers=1)
    Path("t.txt").write_text(" ".join(texts(20)))
    model = {"kind": "transformers", "pretrained": "base", "head": "AutoModelForCausalLM"}
    data = {"kind": "text", "path": "t.txt", "context": 8}
    sh.recipe(model=model | {"hidden": None}, data=data, task={"kind": "language"})
    assert "model.config.is_decoder" in sh("run", "r.toml", status=2).err
    sh("run", "r.toml", "--set", "model.config.is_decoder=true", "--stop-at", 0)


def test_other_tokens_than_the_librarys_are_refused(sh, monkeypatch):
    published("bert", "AutoModel", num_hidden_layers=1)
    rows = (f"{text},{number % 2}\n" for number, text in enumerate(texts(12)))
    Path("t.csv").write_text("text,y\n" + "".join(rows))
    right = subwords.encode_columns
    monkeypatch.setattr(subwords, "encode_columns", lambda *given: right(*given)[..., ::-1].copy())
    with pytest.raises(trainer.InputError, match=r"data\.tokenizer: the model's output"):
        launch(path="t.csv", label="y", text=["text"], context=16)


@pytest.mark.parametrize(("ours", "theirs"), [("llama", "llama"), ("gpt", "gpt2")])
def test_our_own_decoders_are_proved_too(sh, monkeypatch, ours, theirs):
    published(theirs, "AutoModelForCausalLM")
    with monkeypatch.context() as planted:
        planted.setattr(f"trainer.core.kits.language.models.{ours}.attend", lambda q, *_: (q, None))
        with pytest.raises(trainer.InputError, match=r"blocks/0, which is .*\.0 "):
            launch(ours)
    launch(ours)
