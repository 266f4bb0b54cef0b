"""Conversations: templates, masks, packing, preferences, and sampling from what they taught."""

import json
import shutil
import string
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import log_softmax
from typer.testing import CliRunner

import trainer
from trainer.cli.app import app
from trainer.core.engine.protocols.data import DataRequest
from trainer.core.kits.language.data.text import TextData
from trainer.core.kits.language.data.tokenizer import Characters

ALPHABET = string.ascii_lowercase + " <>$\n"
TURN = "<{{ m.role[0] }}>{{ m.content }}{{ eos_token }}"
ASK = "{{ '<a>' if add_generation_prompt }}"
TEMPLATES = {
    "plain": "{% for m in messages %}" + TURN + "{% endfor %}" + ASK,
    "marked": "{% for m in messages %}<{{ m.role[0] }}>{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}${% endgeneration %}{% else %}{{ m.content }}${% endif %}{% "
    "endfor %}" + ASK,
    "thinking": "{% for m in messages %}<{{ m.role[0] }}>"
    "{{ 'hm ' if loop.last and m.role == 'assistant' }}{{ m.content }}${% endfor %}" + ASK,
}
MODEL = {"kind": "llama", "hidden": None, "layers": 1, "width": 16, "heads": 2}


def talk(*words):
    roles = ("user", "assistant") * 2
    return {"messages": [{"role": r, "content": w} for r, w in zip(roles, words, strict=False)]}


def chats(sh, records, template=TEMPLATES["plain"], data=(), **tables):
    Path("tok").mkdir(exist_ok=True)
    Path("tok/tokenizer.json").write_text(Characters(ALPHABET).definition)
    Path("tok/tokenizer_config.json").write_text(
        json.dumps({"eos_token": {"content": "$"}, "chat_template": template})
    )
    Path("c.jsonl").write_text(
        "\n".join(r if isinstance(r, str) else json.dumps(r) for r in records)
    )
    data = {
        "kind": "chat",
        "path": "c.jsonl",
        "tokenizer": "tok",
        "context": 40,
        "holdout": 0,
        **dict(data),
    }
    return sh.recipe(**{"data": data, "model": MODEL, "task": None} | tables)


def chance(model, prompt, answer):
    """The log-probability of an answer, with nothing else in its row."""
    tokens = np.array([ALPHABET.index(c) for c in f"<u>{prompt}$<a>{answer}$"])
    logits = np.asarray(
        jax.jit(lambda x: model(x))(np.pad(tokens, (0, 30 - len(tokens)))[None])[0], float
    )
    return log_softmax(logits, axis=1)[np.arange(len(tokens) - 1), tokens[1:]][
        -len(answer) - 1 :
    ].sum()


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.sampled(1)
def test_a_dry_run_marks_what_the_assistant_says(sh, name):
    recipe = chats(sh, [talk("hi", "yo", "and", "bye")], TEMPLATES[name])
    last = "hm bye" if name == "thinking" else "bye"
    assert sh.json("run", recipe, "--dry-run")["example"] == f"<u>hi$<a>⟦yo$⟧<u>and$<a>⟦{last}$⟧"


@pytest.mark.slow
def test_packed_rows_score_as_each_conversation_alone_and_the_model_learns_to_answer(sh):
    pairs = [("cat", "meow"), ("dog", "woof"), ("cow", "moo")]
    records = [
        talk(*pairs[0]),
        talk(*pairs[1]),
        dict(zip(("prompt", "completion"), pairs[2], strict=True)),
    ]
    hooks = [{"kind": "samples", "prompts": ["dog"], "temperature": 0}]
    chats(sh, records, run={"steps": 150, "batch_size": 2}, eval={"hooks": hooks})
    sh("run", "r.toml", "--stop-at", 3)
    scores, model = sh.json("eval", "runs/r", "--data", "c.jsonl"), trainer.load("runs/r").model
    assert (scores["examples"], scores["tokens"]) == (2, 14)
    assert scores["loss"] == pytest.approx(-sum(chance(model, *pair) for pair in pairs) / 14, 1e-4)
    assert "sample runs/r --chat" in sh("resume", "runs/r").out
    assert sh("sample", "runs/r", "--chat", "--prompt", "cow", "--temperature", 0).out == "moo\n"
    assert Path("runs/r/media/150/samples.txt").read_text() == "> dog\nwoof"
    sh("export", "runs/r", "--out", "out", "--format", "transformers")
    settings = json.loads(Path("out/tokenizer_config.json").read_text())
    assert (settings["eos_token"], settings["chat_template"]) == ("$", TEMPLATES["plain"])
    assert "token_type_ids" not in settings["model_input_names"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "not JSON"),
        ({"text": "a"}, "Its keys are: text"),
        (talk("alone"), "the assistant says nothing"),
        (talk("a", None), "message 2 of its 'messages' needs text"),
        ({"messages": [{"role": "cat", "content": "a"}]}, "has the role 'cat'"),
    ],
)
def test_a_bad_line_is_named(sh, line, message):
    error = sh("run", chats(sh, [talk("a", "b"), "", line]), status=2).err
    assert "c.jsonl, line 3" in error
    assert message in error


def test_long_conversations_are_counted_and_a_template_stays_in_its_sandbox(sh):
    recipe = chats(sh, [talk("a", "b"), talk("a", "b" * 99), talk("a" * 99, "b")])
    assert (
        "2 of the 3 conversations are cut short at data.context = 40 tokens, and 1 "
        in sh("count-params", recipe).err
    )
    assert (
        "unsafe"
        in sh("run", chats(sh, [talk("a", "b")], "{{ messages.__class__.__mro__ }}"), status=2).err
    )


def test_a_context_that_was_not_chosen_cuts_no_conversation(sh):
    """The long one has 3 + 1 + 1 and 3 + 99 + 1 tokens, of which the last is only a label."""
    records = [talk("a", "b"), talk("a", "b" * 99)]
    recipe = chats(sh, records, data={"context": None}, model=MODEL | {"context": 40})
    assert "Set data.context = 107 to keep all" in sh("run", recipe, status=2).err
    assert not Path("runs").exists()
    assert "1 of the 2" in sh("count-params", recipe, "--set", "data.truncate=true").err
    sources = [{"name": "a", "kind": "chat", "path": "c.jsonl"}]
    mixture = {"kind": "mixture", "path": None, "context": None, "sources": sources}
    recipe = chats(sh, records, data=mixture, model=MODEL | {"context": 40})
    assert "data.truncate = true" in sh("count-params", recipe, status=2).err


def test_text_has_the_declared_end_token_between_documents(sh):
    chats(sh, [{"text": "ab"}, {"text": "cd"}])
    data = TextData("c.jsonl", str(Path("tok").absolute()), 2).open(DataRequest(split="order"))
    assert "".join(ALPHABET[token] for token in data.train.tokens) == "ab$cd"


@pytest.mark.parametrize(
    "reference", [{"targets": {"reference": {"kind": "frozen"}}}, {"lora": {"match": "mlp/"}}]
)
@pytest.mark.slow
def test_dpo_starts_at_ln_2_and_follows_its_formula(sh, reference):
    triples = [("cat", "meow", "no"), ("dog", "woof", "moo")]
    records = [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in triples]
    tables = {"task": {"kind": "dpo", "beta": 0.3}, "log": {"every": 1}, "run": {"steps": 4}}
    tables["model"] = MODEL | {"kind": "gpt", "dropout": 0.5}
    sh("run", chats(sh, records, **tables, **reference), "--stop-at", 0)
    models = [trainer.load("runs/r").model]
    sh("resume", "runs/r")
    models.append(trainer.load("runs/r").model)
    before, after = (
        np.array([chance(m, p, c) - chance(m, p, r) for p, c, r in triples]) for m in models
    )
    assert sh.history("runs/r")[0]["train/loss"] == pytest.approx(np.log(2))
    expected = np.log1p(np.exp(-0.3 * (after - before))).mean()
    assert sh.json("eval", "runs/r", "--data", "c.jsonl")["loss"] == pytest.approx(expected, 1e-3)
    assert expected < 0.65
    assert "needs a reference" in sh("run", chats(sh, records, **tables), "--dry-run", status=2).err


def test_init_fits_the_context_to_the_longest_conversation_of_a_csv(sh):
    chats(sh, [])
    Path("c.csv").write_text("mr,ref\n" + "a,b\n" * 200 + f"a,{'b' * 150}\n")
    assert "data.fields.prompt=NAME" in sh("init", "c.csv", status=2).err
    settings = ['model={kind = "gpt"}', "data.tokenizer=tok", "data.fields.prompt=mr"]
    settings.append("data.fields.completion=ref")
    assert sh.json("init", "c.csv", *(f"--set={each}" for each in settings))["rows"] == 201
    assert "context = 192" in Path("c.toml").read_text()
    assert "Warning" not in sh("count-params", "c.toml").err


@pytest.mark.slow
def test_init_drafts_a_recipe_that_runs(sh, monkeypatch):
    chats(sh, [talk("a", "b" * length) for length in range(1, 13)])
    shutil.copytree(
        Path(__file__).parents[2] / "kits/language/llamas/qwen2", "tok", dirs_exist_ok=True
    )
    Path("tok/tokenizer.json").write_text(Characters("abu<>$").definition)
    assert sh.json("init", "c.jsonl", "--set", "model.pretrained=tok")["rows"] == 12
    assert sh.json("run", "c.toml", "--stop-at", 0)["steps"] == 30
    assert "bfloat16" not in Path("c.toml").read_text()
    monkeypatch.setattr("trainer.core.engine.protocols.hardware.Hardware.has_bfloat16", True)
    sh("init", "c.jsonl", "--set", "model.pretrained=tok", "--out", "gpu.toml")
    assert 'precision = "bfloat16"' in Path("gpu.toml").read_text()
    assert sh.json("count-params", "gpu.toml")["total"] > 0


@pytest.mark.slow
def test_a_conversation_remembers_its_earlier_turns(sh):
    talks = [talk("a", "b", "and", "c"), talk("d", "e", "and", "f")] * 4
    sh("run", chats(sh, talks, run={"steps": 150}))
    command = ["sample", "runs/r", "--chat", "--temperature", "0"]
    assert CliRunner().invoke(app, command, input="a\n\nand\n").stdout == "b\nc\n"
    said = CliRunner().invoke(app, [*command, "--json"], input="d\nand").stdout
    assert json.loads(said)["messages"] == talks[1]["messages"]


def test_init_drafts_a_recipe_for_plain_text(sh):
    Path("book.txt").write_text("".join(f"Line {n} of the book.\n" for n in range(500)))
    model = 'model={kind = "gpt", layers = 1, heads = 1, width = 8, context = 32}'
    sh("init", "book.txt", "--set", model, "--set", "data.tokenizer=bytes")
    assert 'kind = "text"' in Path("book.toml").read_text()
    assert sh.json("count-params", "book.toml")["total"] == 8 * (16 + 32 + 40 + 40)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "steps"), [("batch_size=4", 750), ("steps=60", 60), ("epochs=10", 625)]
)
def test_init_fits_its_schedule_to_the_length_and_the_batch_that_are_given(sh, setting, steps):
    Path("book.txt").write_text(np.random.default_rng(0).bytes(16000).hex()[1:])
    model = 'model={kind = "gpt", layers = 1, heads = 1, width = 8, context = 32}'
    sh("init", "book.txt", f"--set={model}", "--set=data.tokenizer=bytes", f"--set=run.{setting}")
    assert f"warmup_steps = {steps // 20}\n" in Path("book.toml").read_text()
