"""Published models on public data, from `init` to an export, beside the library's own trainer.

Both read the first batches in the file's order, with dropout off, and begin with the same head.
"""

import csv
import itertools
import tomllib
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from tiny import logged, read_records, settings, write_records  # noqa: E402

COMPARED = 6


def fine_tune(user, path, **values):
    in_order = settings(data__split="order", data__shuffle=False, log__every=1)
    user("init", path, "--out", "r.toml", *in_order, *settings(**values))
    user("run", "r.toml")
    user("export", "runs/r", "--format", "transformers", "--out", "out", "--step", "latest")


def as_drafted():
    recipe = tomllib.loads(Path("r.toml").read_text())
    return {
        "output_dir": "theirs",
        "max_steps": recipe["run"]["steps"],
        "per_device_train_batch_size": recipe["run"]["batch_size"],
        "learning_rate": recipe["optimizer"]["learning_rate"],
        "weight_decay": recipe["optimizer"]["weight_decay"],
        "max_grad_norm": recipe["optimizer"]["clip_norm"],
        "lr_scheduler_type": "cosine",
        "warmup_steps": recipe["optimizer"]["schedule"]["warmup_steps"],
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
    }


def check_first_losses(user, peer):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **unused):
            control.should_training_stop = state.global_step == COMPARED

    peer.add_callback(Stop())
    peer.train()
    theirs = [record["loss"] for record in peer.state.log_history if "loss" in record]
    ours = logged(user, "train/loss")[:COMPARED]
    print("Ours:", ours, "Theirs:", theirs)
    assert_allclose(ours, theirs, atol=1e-3)


def test_distilbert_tags_wnut(online, user, real_data):
    seqeval = pytest.importorskip("seqeval.metrics")
    path = real_data("wnut17-train.conll")
    lines = (line.split() for line in path.read_text().splitlines())
    sentences = [
        list(zip(*rows, strict=True)) for is_one, rows in itertools.groupby(lines, bool) if is_one
    ]
    fine_tune(
        user,
        path,
        model__pretrained="distilbert/distilbert-base-uncased",
        model__config__dropout=0.0,
        model__config__attention_dropout=0.0,
        data__holdout=0.03,
        run__steps=60,
        optimizer__learning_rate=2e-4,
    )
    user("export", "runs/r", "--format", "transformers", "--out", "start", "--step", 0)
    module = transformers.AutoModelForTokenClassification.from_pretrained("start")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")

    def encoded(words, tags):
        given = tokenizer(list(words), is_split_into_words=True)
        pairs = itertools.pairwise([None, *given.word_ids()])
        labels = [-100 if w in (None, was) else module.config.label2id[tags[w]] for was, w in pairs]
        return {**given, "labels": labels}

    peer = transformers.Trainer(
        module,
        transformers.TrainingArguments(**as_drafted()),
        transformers.DataCollatorForTokenClassification(tokenizer),
        [encoded(*each) for each in sentences[:200]],
    )
    check_first_losses(user, peer)

    held = sentences[-100:]
    write_records("held.jsonl", [{"words": words, "tags": tags} for words, tags in held])
    user("predict", "runs/r", "held.jsonl", "--out", "p.jsonl", "--step", "latest")
    chosen = [record["prediction"] for record in read_records("p.jsonl")]
    f1 = seqeval.f1_score([list(tags) for _, tags in held], chosen)
    print("F1:", f1)
    assert f1 > 0
    scores = user.json("eval", "runs/r", "--data", "held.jsonl", "--step", "latest")
    assert scores["f1"] == pytest.approx(f1)
    module = transformers.pipeline("token-classification", "out").model
    for sentence, ours in zip(held, chosen, strict=True):
        given = {name: torch.tensor([row]) for name, row in encoded(*sentence).items()}
        found = module(**given).logits.argmax(-1)[given["labels"] >= 0]
        assert [module.config.id2label[tag] for tag in found.tolist()] == ours


def test_t5_describes_e2e(online, user, real_data):
    name = "google-t5/t5-small"
    path = real_data("e2e-dev.csv")
    with path.open() as file:
        rows = list(csv.DictReader(file))
    fine_tune(
        user,
        path,
        model__pretrained=name,
        model__config__dropout_rate=0.0,
        data__fields__prompt="mr",
        data__fields__completion="ref",
        data__holdout=0.01,
        run__steps=10,
        run__batch_size=4,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    peer = transformers.Trainer(
        transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dropout_rate=0.0),
        transformers.TrainingArguments(**as_drafted()),
        transformers.DataCollatorForSeq2Seq(tokenizer),
        [tokenizer(row["mr"], text_target=row["ref"]) for row in rows[:200]],
    )
    check_first_losses(user, peer)

    asked = rows[-1::-600]
    write_records("asked.jsonl", asked)
    user("predict", "runs/r", "asked.jsonl", "--out", "p.jsonl", "--tokens", 24)
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    given = tokenizer([row["mr"] for row in asked], padding=True, return_tensors="pt")
    module = transformers.AutoModelForSeq2SeqLM.from_pretrained("out")
    written = module.generate(**given, max_new_tokens=24)
    theirs = tokenizer.batch_decode(written, skip_special_tokens=True)
    assert all(theirs)
    assert [record["completion"] for record in read_records("p.jsonl")] == theirs


def test_minilm_embeds_gsm8k(online, user, real_data):
    library = pytest.importorskip("sentence_transformers")
    datasets = pytest.importorskip("datasets")
    from sentence_transformers.sentence_transformer import losses

    name = "sentence-transformers/all-MiniLM-L6-v2"
    path = real_data("gsm8k-test.jsonl")
    rows = read_records(path)
    calm = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    fine_tune(
        user,
        path,
        **{f"model__config__{key}": value for key, value in calm.items()},
        data__fields__anchor="question",
        data__fields__positive="answer",
        data__holdout=0.03,
        run__steps=10,
        run__batch_size=8,
    )
    model = library.SentenceTransformer(name, config_kwargs=calm)

    def in_order(dataset, batch_size, **unused):
        return torch.utils.data.BatchSampler(range(len(dataset)), batch_size, False)

    peer = library.SentenceTransformerTrainer(
        model,
        library.SentenceTransformerTrainingArguments(**as_drafted(), batch_sampler=in_order),
        datasets.Dataset.from_list(rows[:200]),
        loss=losses.MultipleNegativesRankingLoss(model),
    )
    check_first_losses(user, peer)

    write_records("asked.jsonl", rows[-20:])
    user("predict", "runs/r", "asked.jsonl", "--out", "p.jsonl", "--step", "latest")
    theirs = library.SentenceTransformer("out").encode([row["question"] for row in rows[-20:]])
    assert_allclose([each["prediction"] for each in read_records("p.jsonl")], theirs, atol=1e-5)
