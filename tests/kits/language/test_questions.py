"""`choices` and `answers`, against transformers' stored logits and lm-evaluation-harness."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax
from test_llama import LETTERS, pretrained

import trainer
from trainer.core.kits.language import scores
from trainer.core.kits.language.scores import Choices

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def with_set(sh, records, eval=None, **keys):
    write("q.jsonl", records)
    sets = [{"name": "q", "path": "q.jsonl", **keys}]
    expected = pretrained(sh, "llama", eval={"sets": sets, **(eval or {})}, run={"steps": 2})
    for name in ("base/tokenizer.json", "text.txt"):
        text = Path(name).read_text()
        Path(name).write_text(
            text.replace("\n", " ") if ".txt" in name else text.replace("\\n", " ")
        )
    return expected


@pytest.fixture
def log_probabilities(monkeypatch):
    found = []
    own = Choices.log_probabilities
    monkeypatch.setattr(Choices, "log_probabilities", lambda *a: found.append(own(*a)) or found[-1])
    return found


@pytest.mark.slow
def test_choices_are_ranked_by_their_log_probabilities(sh, log_probabilities):
    offered = ["ab", "cdefg", "h"]
    answers = [0, "B", "h", 2, "a"]
    prompts = ["abc", "de ", "srq pon", "k" * 70, "m"]
    records = [
        {"prompt": prompt, "choices": offered, "answer": answer}
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    with_set(sh, records, score="choices", eval={"metric": "q/accuracy_norm"})
    ended = sh.json("run", "r.toml")
    model = trainer.load("runs/r").model

    def plainly(prompt, choice):
        ids = np.array([LETTERS.replace("\n", " ").index(c) for c in f"{prompt} {choice}"])[-65:]
        logits = model(np.pad(ids[:-1], (0, 65 - len(ids)))[None])[0]
        each = log_softmax(np.asarray(logits), -1)[np.arange(len(ids) - 1), ids[1:]]
        return each[len(prompt.rstrip()) - len(f"{prompt} {choice}") :].sum()

    expected = np.array([[plainly(prompt, choice) for choice in offered] for prompt in prompts])
    np.testing.assert_allclose(log_probabilities[-1], expected, atol=1e-4)
    right = [0, 1, 2, 2, 0]
    metrics = ended["metrics"]
    assert metrics["eval/q/accuracy"] == np.mean(expected.argmax(1) == right)
    assert ended["best"]["value"] == np.mean((expected / [2, 5, 1]).argmax(1) == right)
    assert sh.json("eval", "runs/r")["q/accuracy"] == metrics["eval/q/accuracy"]


@pytest.mark.slow
def test_answers_are_matched_after_extraction_and_given_to_a_metric(sh):
    Path("m.py").write_text("def hints(prompts, completions, hint):\n    return hint\n")
    with_set(sh, [{"prompt": "a", "answer": "b", "hint": 0}], score="answers", tokens=4)
    sh("run", "r.toml")
    prompts = ["ab", "cd", "ef", "gh"]
    said = trainer.load("runs/r").generate(prompts, 4)
    answers = [f" {said[0]}\n", ["?", said[1]], said[2].strip()[0] + "?", "?"]
    rows = zip(prompts, answers, [1, 2, 3, 6], strict=True)
    write("q.jsonl", [dict(zip(("prompt", "answer", "hint"), row, strict=True)) for row in rows])
    assert sh.json("eval", "runs/r")["q/exact_match"] == 0.5
    keys = ["--set=eval.sets.0.extract='(\\w)'", "--set=eval.sets.0.metric=m.py:hints"]
    ended = sh.json("run", "r.toml", "--dir", "m", *keys, "--set=eval.metric=q/hints")
    assert (ended["metrics"]["eval/q/exact_match"], ended["best"]["value"]) == (0.75, 3)
    Path("m.py").unlink()
    assert sh.json("eval", "m")["q/hints"] == 3


GOOD = {"prompt": "a", "choices": ["b", "c"], "answer": 0}


@pytest.mark.parametrize(
    ("score", "change", "message"),
    [
        ("choices", {"choices": ["b"]}, 'needs "choices"'),
        ("choices", {"answer": None}, 'needs an "answer"'),
        ("choices", {"answer": 2}, "fits 0 of its 2"),
        ("choices", {"answer": "none of these"}, "fits 0 of its 2"),
        ("choices", {"prompt": None}, 'no "prompt"'),
        ("answers", {"answer": None, "choices": None}, 'needs an "answer"'),
    ],
)
def test_a_malformed_record_is_refused_with_its_line(sh, score, change, message):
    good = GOOD if score == "choices" else {"prompt": "a", "answer": "b"}
    with_set(sh, [good, good | change], score=score)
    said = sh("run", "r.toml", status=2).err
    assert "q.jsonl, line 2" in said
    assert message in said


def test_a_misspelt_name_in_a_sets_own_fields_is_refused(sh):
    with_set(sh, [GOOD | {"better": "c"}], score="choices", fields={"prompt": "beter"})
    assert "eval.sets.0.fields: no record has 'beter'" in sh("run", "r.toml", status=2).err


def test_questions_that_were_trained_on_and_unknown_metrics_are_refused(sh):
    write("chats.jsonl", [{"prompt": "a", "completion": "b"}])
    write("q.jsonl", [GOOD])
    sh.recipe(
        data={"kind": "chat", "path": "chats.jsonl", "context": 64, "holdout": 0},
        model={"kind": "gpt", "hidden": None, "layers": 1, "width": 8, "heads": 1},
        task=None,
        eval={"sets": [{"name": "q", "path": "q.jsonl", "score": "choices"}], "metric": "loss"},
    )
    assert "is training data" in sh("run", "r.toml", status=2).err
    write("q.jsonl", [GOOD | {"prompt": "z"}])
    assert "It has: q/accuracy" in sh("run", "r.toml", status=2).err


@pytest.mark.parity
def test_choices_equal_lm_evaluation_harness_on_each_question(
    sh, online, real_data, log_probabilities
):
    lm_eval = pytest.importorskip("lm_eval")

    lines = real_data("arc-easy.jsonl").read_text().splitlines(keepends=True)
    Path("arc.jsonl").write_text("".join(sorted(lines, key=len)[:200]))
    write("chats.jsonl", [{"prompt": "Hi", "completion": "Hello."}])
    sh.recipe(
        data={"kind": "chat", "path": "chats.jsonl", "context": 64, "holdout": 0},
        model={"kind": "llama", "hidden": None, "pretrained": SMOL},
        lora={"match": "query"},
        task=None,
        eval={"sets": [{"name": "arc", "path": "arc.jsonl", "score": "choices"}], "batch_size": 2},
    )
    ours = sh.json("eval", "r.toml")
    task = {
        "task": "arc",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "arc.jsonl"}, "cache_dir": "datasets"},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    model = {"pretrained": SMOL, "dtype": "float32"}
    theirs = lm_eval.simple_evaluate("hf", model, [task], batch_size=16, device="cpu")
    samples = sorted(theirs["samples"]["arc"], key=lambda sample: sample["doc_id"])
    gaps = []
    for sample, found in zip(samples, log_probabilities[0], strict=True):
        gaps += list(found - [value for value, _ in sample["filtered_resps"]])
        gold = sample["doc"]["gold"]
        lengths = list(map(len, sample["doc"]["choices"]))
        assert sample["acc"] == (found.argmax() == gold)
        assert sample["acc_norm"] == ((found / lengths).argmax() == gold)
    print(ours, f"The log-probabilities differ by at most {np.abs(gaps).max():.1g}.")
    assert np.abs(gaps).max() < 1e-3
    assert ours["arc/accuracy"] == theirs["results"]["arc"]["acc,none"]
    assert ours["arc/accuracy_norm"] == theirs["results"]["arc"]["acc_norm,none"]


@pytest.mark.slow
@pytest.mark.parametrize("space", ["", " "])
def test_a_choice_in_a_chat_has_the_tokens_of_a_trained_reply(sh, monkeypatch, space):
    """SentencePiece would put a space before a choice on its own, whatever the template does."""
    tokenizers = pytest.importorskip("tokenizers")
    pieces = ["</s>", "▁", ":", "a", "b", "c", "▁a", "▁b", "▁c"]
    model = tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", c) for c in "abc"])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    Path("t").mkdir()
    tokenizer.save("t/tokenizer.json")
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}:"
        "{% else %}" + space + "{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    write("t/tokenizer_config.json", [{"eos_token": "</s>", "chat_template": template}])
    write("chats.jsonl", [{"prompt": "c", "completion": "b"}])
    write("q.jsonl", [GOOD])
    sh.recipe(
        data={"kind": "chat", "path": "chats.jsonl", "tokenizer": "t", "context": 16, "holdout": 0},
        model={"kind": "gpt", "hidden": None, "layers": 1, "width": 8, "heads": 1},
        task=None,
        eval={"sets": [{"name": "q", "path": "q.jsonl", "score": "choices", "chat": True}]},
    )
    scored = []
    own = scores._rows
    monkeypatch.setattr(scores, "_rows", lambda *given: scored.extend(given[0]) or own(*given))
    sh("eval", "r.toml")
    wholes = [tokenizer.encode(f"a:{space}{choice}").ids for choice in "bc"]
    assert scored == [(whole[:2], whole[2:]) for whole in wholes]
