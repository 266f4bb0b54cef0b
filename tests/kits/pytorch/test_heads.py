"""Each head from a file to an export, against the library that defines its job."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import trainer
from trainer.core.engine.data.hashing import hashes_of
from trainer.core.engine.runs.building import build
from trainer.core.engine.storage.stored import StoredRun

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from tiny import logged, published, read_records, settings, texts, write_records  # noqa: E402

TAGS = ["O", "B-pet", "I-pet", "B-colour", "I-colour"]
WHOLE = settings(model__pretrained="base", run__batch_size=12, run__steps=3, log__every=1)
WHOLE += settings(data__holdout=0.25, data__split="order")


def tags_of(words):
    kinds = ["pet" if w[:3] in "cat dog" else "colour" if w in "red blue" else "" for w in words]
    pairs = zip(["", *kinds], kinds, strict=False)
    return [f"{'I' if kind == before else 'B'}-{kind}" if kind else "O" for before, kind in pairs]


def tagged(tokenizer, sentences):
    given = tokenizer(sentences, is_split_into_words=True, padding=True, return_tensors="pt")
    labels = torch.full(given["input_ids"].shape, -100)
    for row, words in enumerate(sentences):
        for word, tag in enumerate(tags_of(words)):
            labels[row, given.word_to_tokens(row, word).start] = TAGS.index(tag)
    return {**given, "labels": labels}


@pytest.mark.parametrize("form", ["transformers", "peft"])
def test_tagging(sh, form):
    seqeval = pytest.importorskip("seqeval.metrics")
    head = "AutoModelForTokenClassification"
    module, tokenizer = published("bert", head, id2label=dict(enumerate(TAGS)))
    sentences = [text.split() for text in texts(16)]
    lines = ("".join(map("{}\t{}\n".format, words, tags_of(words))) for words in sentences)
    Path("r.conll").write_text("\t\n".join(lines))
    lora = settings(lora__match="query", optimizer__learning_rate=0.05) if form == "peft" else []
    sh("init", "r.conll", *WHOLE, *lora)
    sh("run", "r.toml")
    first = module(**tagged(tokenizer, sentences[:12])).loss.item()
    assert logged(sh, "train/loss")[0] == pytest.approx(first, rel=1e-4)

    sh("predict", "runs/r", "r.conll", "--out", "p.jsonl", "--step", 3)
    chosen = [record["prediction"] for record in read_records("p.jsonl")]
    f1 = seqeval.f1_score(list(map(tags_of, sentences[12:])), chosen[12:])
    assert logged(sh, "eval/f1")[-1] == pytest.approx(f1)
    assert set(trainer.load("runs/r").predict(["the cats"])["prediction"][0]) <= set(TAGS)

    sh("export", "runs/r", "--format", form, "--out", "out", "--step", 3)
    if form == "peft":
        config = transformers.AutoConfig.from_pretrained("out/base_config.json")
        base = getattr(transformers, head).from_pretrained("base", config=config)
        module = pytest.importorskip("peft").PeftModel.from_pretrained(
            base, "out", torch_device="cpu"
        )
    else:
        module = transformers.pipeline("token-classification", "out").model
    given = tagged(tokenizer, sentences)
    found = module(**given).logits.argmax(-1)[given["labels"] >= 0]
    assert [module.config.id2label[n] for n in found.tolist()] == [
        t for each in chosen for t in each
    ]


def test_a_fork_keeps_its_tags_and_scores_no_sentence_that_was_trained_on(sh):
    published("bert", "AutoModel", num_hidden_layers=1)
    rows = [{"tokens": text.split(), "pos": tags_of(text.split())} for text in texts(30)]
    write_records("r.jsonl", rows[:20] * 2)
    write_records("grown.jsonl", [{"tokens": ["a"], "pos": ["B-a"]}, *rows[::-1]])
    sh("init", "r.jsonl", "--label", "pos", *settings(model__pretrained="base"))
    sh("run", "r.toml", "--stop-at", 0)
    sh("resume", "runs/r", "--dir", "fork", "--stop-at", 0, "--set", "data.path=grown.jsonl")
    old, new = (build(run.recipe, run).data for run in map(StoredRun.open, ("runs/r", "fork")))
    assert list(new.schema.spec.tags) == [*old.schema.spec.tags, "B-a"]
    for scored in (old.heldout, new.heldout):
        assert set(hashes_of(scored).values).isdisjoint(hashes_of(old.train).values)


def test_a_classifier_that_reads_the_last_end_token(sh):
    head = "AutoModelForSequenceClassification"
    module, tokenizer = published("bart", head, id2label={0: "p", 1: "q"})
    rows = [f"{text},{'pq'[number % 2]}\n" for number, text in enumerate(texts(16))]
    Path("r.csv").write_text("t,y\n" + "".join(rows))
    sh("init", "r.csv", "--label", "y", *WHOLE, *settings(data__text=["t"], data__context=16))
    sh("run", "r.toml")
    given = tokenizer(texts(16)[:12], padding=True, return_tensors="pt")
    first = module(**given, labels=torch.arange(12) % 2).loss.item()
    assert logged(sh, "train/loss")[0] == pytest.approx(first, rel=1e-4)
    assert (
        sh.json("export", "runs/r", "--format", "transformers", "--out", "o")["difference"] < 1e-4
    )


def test_entities_are_seqevals():
    seqeval = pytest.importorskip("seqeval.metrics")
    from trainer.core.kits.pytorch.model_loss import entity_scores

    names = np.array(["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in ("a", "b-c"))])
    random = np.random.default_rng(0)
    right = random.integers(len(names), size=(200, 9))
    chosen = np.where(random.random(right.shape) < 0.7, right, np.roll(right, 1, 0))
    found = entity_scores(right, chosen, names.tolist())
    rows = names[right].tolist(), names[chosen].tolist()
    for name in ("f1", "precision", "recall", "accuracy"):
        assert found[name] == pytest.approx(getattr(seqeval, f"{name}_score")(*rows))


@pytest.mark.parametrize("kind", ["t5", "mbart"])
def test_sequence_to_sequence(sh, kind):
    module, tokenizer = published(kind, "AutoModelForSeq2SeqLM", "$A </s>")
    prompts, completions = texts(16), texts(16, seed=1)
    rows = map("{},{}\n".format, prompts, completions)
    Path("r.csv").write_text("mr,ref\n" + "".join(rows))
    fields = {"prompt": "mr", "completion": "ref"}
    write_records("q.jsonl", [{"prompt": p, "answer": "cat"} for p in texts(3, seed=2)])
    named = [
        word
        for ours, theirs in fields.items()
        for word in ("--set", f"data.fields.{ours}={theirs}")
    ]
    sh("init", "r.csv", *WHOLE, *named, *settings(optimizer__learning_rate=0.03))
    asked = 'eval.sets=[{name = "q", path = "q.jsonl", score = "answers", tokens = 3}]'
    sh("run", "r.toml", "--set", asked)
    given = tokenizer(prompts[:12], text_target=completions[:12], padding=True, return_tensors="pt")
    given["labels"][given["labels"] == 0] = -100
    assert logged(sh, "train/loss")[0] == pytest.approx(module(**given).loss.item(), rel=1e-4)
    assert len(logged(sh, "eval/q/exact_match")) > 1

    sh("predict", "runs/r", "r.csv", "--out", "p.jsonl", "--tokens", 6)
    sh("export", "runs/r", "--format", "transformers", "--out", "out")
    module = transformers.AutoModelForSeq2SeqLM.from_pretrained("out")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    given = tokenizer(prompts, padding=True, return_tensors="pt")
    written = tokenizer.batch_decode(
        module.generate(**given, max_new_tokens=6), skip_special_tokens=True
    )
    assert any(written)
    assert [record["completion"] for record in read_records("p.jsonl")] == written


@pytest.mark.parametrize(
    ("prompt", "negatives"), [("", ["negative"]), ("red bird ", ["negative_1", "negative_2"])]
)
def test_embeddings(sh, prompt, negatives):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import evaluation, losses, modules

    published("bert", "AutoModel")
    layers = modules.Transformer("base"), modules.Pooling(16, "cls"), modules.Dense(16, 8)
    prompts = {"prompts": {"own": prompt}, "default_prompt_name": "own"} if prompt else {}
    library.SentenceTransformer(modules=layers, **prompts).save("base")
    Path("base/sentence_bert_config.json").write_text('{"do_lower_case": true}')
    model = library.SentenceTransformer("base")
    columns = {name: texts(16, n) for n, name in enumerate(["anchor", "positive", *negatives])}
    columns["anchor"] = [text.title() for text in columns["anchor"]]
    write_records("r.jsonl", ({name: columns[name][n] for name in columns} for n in range(16)))
    sh("init", "r.jsonl", *WHOLE)
    sh("run", "r.toml")
    features = [model.preprocess(column[:12], prompt=prompt) for column in columns.values()]
    first = losses.MultipleNegativesRankingLoss(model)(features, None).item()
    assert logged(sh, "train/loss")[0] == pytest.approx(first, rel=1e-4)

    sh("export", "runs/r", "--format", "transformers", "--out", "out", "--step", 3)
    sh("predict", "runs/r", "r.jsonl", "--out", "p.jsonl", "--step", 3)
    model = library.SentenceTransformer("out")
    ours = [record["prediction"] for record in read_records("p.jsonl")]
    assert_allclose(ours, model.encode(columns["anchor"]), atol=1e-5)
    queries = {str(n): text for n, text in enumerate(columns["anchor"][12:])}
    held_out = [text for name in ["positive", *negatives] for text in columns[name][12:]]
    corpus = {str(n): text for n, text in enumerate(held_out)}
    scores = evaluation.InformationRetrievalEvaluator(
        queries,
        corpus,
        {n: {n} for n in queries},
        query_prompt=prompt,
        corpus_prompt=prompt,
        mrr_at_k=[12],
    )(model)
    for name, theirs in (("recall_at_1", "recall@1"), ("mrr", "mrr@12")):
        assert logged(sh, f"eval/{name}")[-1] == pytest.approx(scores[f"cosine_{theirs}"])
    halves = ["--set", "run.microbatches=2", "--dir", "halves"]
    assert "compares those of a batch" in sh("run", "r.toml", *halves, status=2).err


@pytest.mark.parametrize("field", ["negative", "Negative-1"])
def test_a_scored_file_keeps_its_negatives_whatever_the_training_file_has(sh, field):
    published("bert", "AutoModel")
    columns = {name: texts(16, n) for n, name in enumerate(["anchor", "positive", field])}
    rows = [{name: columns[name][n] for name in columns} for n in range(16)]
    pairs = [{"anchor": row["anchor"], "positive": row["positive"]} for row in rows]
    for name, records in ("triplets", rows[:12]), ("pairs", pairs[:12]), ("test", rows[12:]):
        write_records(f"{name}.jsonl", records)
    write_records("fewer.jsonl", pairs[12:])
    sh("init", "triplets.jsonl", "--out", "r.toml", *settings(model__pretrained="base"))

    def loss(path, scored):
        paths = f"--set=data.path={path}.jsonl", f"--set=data.eval_path={scored}.jsonl"
        return sh.json("eval", "r.toml", *paths)["loss"]

    assert loss("pairs", "test") == loss("triplets", "test") > loss("triplets", "fewer")


def test_negatives_that_the_first_record_lacks_are_not_passed_over(sh):
    published("bert", "AutoModel")
    rows = [{"anchor": text, "positive": "cat", "negative": "dog"} for text in texts(16)]
    write_records("r.jsonl", [{"anchor": "a", "positive": "cat"}, *rows])
    assert "line 1: its 'negative' must be" in sh("init", "r.jsonl", *WHOLE, status=2).err


@pytest.mark.parametrize(
    ("line", "label"),
    [("{n}\t{word}\t{tag}", None), ("{n} {word} {tag} -", 3), ("{tag} {word}", 1)],
)
def test_neither_a_words_number_nor_its_tag_is_the_word(sh, line, label):
    from trainer.core.kits.pytorch import record_files

    words, tags = ["2", "cats"], ["O", "B-pet"]
    lines = [line.format(n=n + 1, word=words[n], tag=tags[n]) for n in range(2)]
    Path("r.conll").write_text("\n".join([*lines, "", *lines]))
    found = [record for _, record in record_files.read("r.conll", None, None, label)]
    assert found == [{"words": words, "tags": tags}] * 2


def test_a_decoders_export_classifies_a_batch_as_it_does_each_text(sh):
    published("llama", "AutoModelForCausalLM", "<s> $A", pad_token_id=None, num_hidden_layers=1)
    rows = (f"{text},{'ab'[n % 2]}\n" for n, text in enumerate(texts(16)))
    Path("r.csv").write_text("t,y\n" + "".join(rows))
    sh("init", "r.csv", "--label", "y", *WHOLE, *settings(data__text=["t"]))
    sh("run", "r.toml")
    sh("export", "runs/r", "--format", "transformers", "--out", "out")
    pipeline = transformers.pipeline("text-classification", "out")
    alone, together = ([r["score"] for r in pipeline(texts(4), batch_size=n)] for n in (1, 4))
    assert_allclose(together, alone, atol=1e-5)


def test_a_classifier_of_arrays_leaves_with_the_config_that_the_library_would_save(sh):
    head = "AutoModelForSequenceClassification"
    module, tokenizer = published("bert", head, id2label=dict(enumerate("xyz")))
    given = dict(tokenizer(texts(4), padding=True, return_tensors="pt"), labels=torch.eye(4, 3))
    np.savez("a.npz", **given)
    model = {"kind": "transformers", "pretrained": "base", "head": head, "hidden": None}
    tables = {"data": {"path": "a.npz", "holdout": 0}, "run": {"batch_size": 4, "steps": 1}}
    sh("run", sh.recipe(model=model, task={"kind": "model_loss"}, **tables))
    sh("export", "runs/r", "--format", "transformers", "--out", "out")
    module(**given)
    config = transformers.AutoConfig.from_pretrained("out")
    assert config.id2label == module.config.id2label
    assert config.problem_type == module.config.problem_type


def test_a_repeated_text_is_no_negative():
    from trainer.core.kits.pytorch.model_loss import ModelLoss

    class Model:
        own_loss = None
        embed = staticmethod(lambda tokens: np.eye(4, dtype="f")[tokens[:, 0]])

    batch = {"anchor": np.array([[0], [0], [1]]), "positive": np.array([[2], [3], [3]])}
    losses = ModelLoss(spec=trainer.DataSpec(batch)).loss(Model(), batch).values
    assert_allclose(losses, [0, 0, np.log(2)], atol=1e-6)


def test_any_head_on_arrays_with_the_models_own_names(sh):
    head = "AutoModelForQuestionAnswering"
    module, tokenizer = published("bert", head)
    given = dict(tokenizer(texts(4), padding=True, return_tensors="pt"))
    given |= {"start_positions": torch.arange(4), "end_positions": torch.arange(4) + 1}
    np.savez("a.npz", **given)
    model = {"kind": "transformers", "pretrained": "base", "head": head, "hidden": None}
    tables = {"data": {"path": "a.npz", "holdout": 0}, "run": {"batch_size": 4, "steps": 1}}
    sh("run", sh.recipe(model=model, task={"kind": "model_loss"}, **tables))
    assert logged(sh, "train/loss")[0] == pytest.approx(module(**given).loss.item(), rel=1e-4)
    assert (
        sh.json("export", "runs/r", "--format", "transformers", "--out", "o")["difference"] < 1e-4
    )
    assert (
        "Did you mean"
        in sh("run", "r.toml", *settings(model__head=head[:-1]), "--dir", "x", status=2).err
    )
