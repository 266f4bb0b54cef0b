"""Text, records, prompts and token ids are read as what they are, or refused."""

import csv
import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from trainer import InputError
from trainer.config.recipe import recipe_from
from trainer.core.engine.assembly.resolve import open_data, resolve_components
from trainer.core.engine.data import inputs
from trainer.core.engine.data.order import permute
from trainer.core.engine.protocols.data import DataSchema
from trainer.core.engine.storage import migrate
from trainer.core.kits.language.data import tokenizer
from trainer.core.kits.language.data.chat import ChatData, _packed
from trainer.core.kits.language.data.prompts import PromptData
from trainer.core.kits.language.data.template import PLAIN
from trainer.core.kits.language.data.text import TextData
from trainer.core.kits.language.data.tokenizer import Bytes, Characters, Subwords, identity
from trainer.core.kits.language.data.tokens import TokenData
from trainer.core.kits.language.tasks.rewards import records_in
from trainer.protocols import DataRequest

pytestmark = pytest.mark.usefixtures("sh")
IN_ORDER = DataRequest(split="order")


def write_records(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def text_of(name, request=IN_ORDER, **keys):
    return bytes(TextData(name, "bytes", 1, **keys).open(request).train.tokens.tolist()).decode()


def prompts_of(name, **keys):
    data = PromptData(name, **keys).open(IN_ORDER)
    batch = data.train[np.arange(len(data.train))]
    return list(map(data.text_codec.decode, batch["x"])), records_in(batch["record"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_decides_the_encoding(encoding):
    Path("t.txt").write_text("Москва", encoding)
    assert text_of("t.txt") == text_of("t.txt", encoding="cp1252") == "Москва"
    assert prompts_of("t.txt")[0] == ["Москва"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_bytes_that_are_not_utf_8_are_refused_with_their_line(pack):
    Path("t.txt").write_bytes(pack("\ufffd\r\n".encode() * 9000 + "Москва".encode("cp1251")))
    with pytest.raises(InputError, match=r"t\.txt, line 9001: the byte 0xcc .* data\.encoding"):
        text_of("t.txt")
    assert text_of("t.txt", encoding="cp1251").endswith("\nМосква")  # noqa: RUF001


def test_utf_16_with_no_mark_is_not_guessed():
    Path("t.txt").write_text("Some words", "utf-16-le")
    with pytest.raises(InputError, match=r"data\.encoding"):
        text_of("t.txt")
    with inputs.open_text(Path("t.txt"), "utf-16-le") as (text, _):
        assert text.read() == "Some words"


@pytest.mark.parametrize(
    ("name", "separator"), [("q.csv", ","), ("q.tsv", "\t"), ("q.csv", ";"), ("q.txt", "|")]
)
def test_csv_is_read_as_records(name, separator):
    asked = 'One, "two";\nthree?'
    with Path(name).open("w", newline="") as file:
        rows = [["prompt", "answer"], [asked, "4"], [], ["", ""], ["Five", "6"]]
        csv.writer(file, delimiter=separator).writerows(rows)
    records = [{"prompt": asked, "answer": "4"}, {"prompt": "Five", "answer": "6"}]
    assert prompts_of(name) == ([asked, "Five"], records)
    assert text_of(name, field="prompt") == f"{asked}\nFive"
    data = ChatData(name, pack=False, template=False).open(IN_ORDER)
    assert data.show(data.train[np.array(0)]) == f"{asked}⟦4⟧"
    assert prompts_of(name, plain=True)[0][0] == f"prompt{separator}answer"


@pytest.mark.parametrize(
    ("content", "refusal"),
    [
        ("prompt\nOne\nTwo, three\n", "line 3: 2 cell"),
        ('prompt,answer\na,b\n"open,c\nd,e\n', "line 3: unexpected end"),
        ("prompt,prompt\na,b\n", "two columns"),
        ("What is 1?,1\nWhat is 2?,2\n", r"data\.fields\.prompt"),
        ("messages\n\"[{'role': 'user'}]\"\n", "a list of messages is JSON"),
    ],
)
def test_csv_that_has_no_one_reading_is_refused(content, refusal):
    Path("q.csv").write_text(content)
    with pytest.raises(InputError, match=refusal):
        prompts_of("q.csv")


def test_each_conversation_goes_into_the_fullest_row_that_has_room():
    lengths = np.random.default_rng(0).integers(1, 21, 300)
    rows = []
    for line in permute(np.arange(300), 300, 0).tolist():
        fitting = [row for row in rows if lengths[[*row, line]].sum() <= 20]
        if fitting:
            max(fitting, key=lambda row: lengths[row].sum()).append(line)
        else:
            rows.append([line])
    assert _packed(np.arange(300), lengths, 20) == rows


def test_fields_are_named_and_lines_with_commas_stay_lines():
    Path("q.csv").write_text("mr,question\na,b\n")
    assert prompts_of("q.csv", fields={"prompt": "mr"})[0] == ["a"]
    with pytest.raises(InputError, match="no record has 'rm'"):
        prompts_of("q.csv", fields={"prompt": "rm"})
    Path("q.txt").write_text("3,1,2\n2,3,1\n")
    assert prompts_of("q.txt")[0] == ["3,1,2", "2,3,1"]


def test_no_document_is_lost_or_trained_as_json_unasked():
    write_records("t.txt", [{"body": "one"}, {"body": "two"}])
    with pytest.raises(InputError, match=r"keys are: body.*data\.field"):
        text_of("t.txt")
    assert text_of("t.txt", field="body") == "one\ntwo"
    assert text_of("t.txt", plain=True) == Path("t.txt").read_text()
    write_records("t.jsonl", [{"text": "one"}, {"body": "two"}])
    with pytest.raises(InputError, match=r"line 2: .*data\.skip_missing"):
        text_of("t.jsonl")
    write_records("empty.jsonl", [{"id": 1, "text": None}, {"id": 2, "text": "one"}])
    for name, keys in (("t.jsonl", {"skip_missing": True}), ("empty.jsonl", {})):
        with pytest.warns(UserWarning, match="Left out 1 record"):
            assert text_of(name, **keys) == "one"


def test_a_run_that_began_on_csv_or_json_as_plain_text_goes_on_so():
    for name, content in (("t.csv", "text,id\na,1\n"), ("t.txt", '{"body": "a"}\n')):
        Path(name).write_text(content)
        data = {"kind": "text", "path": name, "tokenizer": "bytes", "context": 1, "holdout": 0}
        recipe = recipe_from({"data": data, "model": {"kind": "gpt"}}, {})
        stored = TextData(name, "bytes", 1, plain=True).open(IN_ORDER).schema.to_json()
        schema = DataSchema.from_json(migrate.data_schema(stored | {"version": 3}, recipe))
        train = open_data(resolve_components(recipe), schema)[1].train
        assert bytes(train[np.arange(len(train))]["x"][:, 0].tolist()) == content[:-1].encode()


def test_a_prompt_has_its_choices_and_its_tools_and_a_reward_no_special_token():
    Path("tokenizer.json").write_text(Bytes().definition)
    config = {"chat_template": PLAIN, "pad_token": "<pad>"}
    Path("tokenizer_config.json").write_text(json.dumps(config))
    record = {"prompt": "?", "choices": ["x", "y"], "answer": 1, "tools": [{"name": "f"}]}
    write_records("q.jsonl", [record])
    (asked,), (given,) = prompts_of("q.jsonl", tokenizer="tokenizer.json")
    assert asked == 'Tools:\n[{"name": "f"}]\n\nUser:\n?\nA. x\nB. y\n\n\nAssistant:\n'
    assert (given["answer"], given["choices"]) == (1, ["x", "y"])
    config["chat_template"] = "{{ messages[0].content }}"
    Path("tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r'line 1: .*data\.may_drop = \["tools"\]'):
        prompts_of("q.jsonl", tokenizer="tokenizer.json")
    codec = PromptData("q.jsonl", "tokenizer.json", may_drop=["tools"]).open(IN_ORDER).text_codec
    assert codec.answer(codec.encode("a<pad>b")) == "ab"


def test_a_long_record_is_kept_whole_and_sets_the_size_of_no_batch():
    records = [{"prompt": "ab", "id": number} for number in range(9)]
    records += [{"prompt": "a" * 2000, "id": 9}, {"prompt": "b", "tests": "é" * 100_000}]
    write_records("q.jsonl", records)
    assert prompts_of("q.jsonl") == ([record["prompt"] for record in records], records)
    data = PromptData("q.jsonl").open(IN_ORDER)
    assert data.schema.spec.usual_length == 2
    assert data.schema.spec.example["record"].shape[0] < 4096
    assert records_in(data.train[np.array([[0, 1], [10, 2]])]["record"][1]) == records[10:1:-8]


def zipf_ids(vocabulary):
    return (vocabulary ** np.random.default_rng(0).random(20_000)).astype(int)


def llm_c(declared, ids):
    return (
        np.pad(np.int32([20240520, 1, declared]), (0, 253)).tobytes() + ids.astype("u2").tobytes()
    )


@pytest.mark.parametrize(
    ("content", "dtype", "refusal"),
    [
        (zipf_ids(65).astype("u4"), "uint16", "wider"),
        (zipf_ids(128_000).astype("u4"), "uint16", "wider"),
        (zipf_ids(50_000).astype("u2"), "uint8", "wider"),
        (zipf_ids(50_000).astype("i8"), "int32", "wider"),
        (zipf_ids(65).astype("u1"), "uint16", "narrower"),
        (llm_c(30_000, zipf_ids(999)), None, "declares 30,000 tokens, but it holds 20,000"),
        (b"PK\x03\x04" + bytes(96), "uint16", "zip archive"),
        (gzip.compress(zipf_ids(999)), "uint8", "gzip"),
        (b"To be, or not to be.\n" * 99, "uint16", "holds text"),
        (b"12 7 1003\n" * 99, "uint8", "holds text"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_token_file_that_is_something_else_is_refused(content, dtype, refusal):
    Path("t.bin").write_bytes(bytes(content))
    np.save("good.npy", zipf_ids(65))
    schema = TokenData("good.npy", context=8).open(IN_ORDER).schema
    with pytest.raises(InputError, match=refusal):
        TokenData("t.bin", dtype, 8).open(IN_ORDER)
    with pytest.raises(InputError, match=refusal):
        TokenData("good.npy", dtype, 8).read("t.bin", schema)


@pytest.mark.parametrize("vocabulary", [3, 65, 256, 300, 50_257, 65_536, 128_000])
def test_a_token_file_of_the_right_width_is_read(vocabulary):
    ids = zipf_ids(vocabulary)
    for dtype in (
        each for each in ("uint8", "uint16", "uint32") if ids.max() <= np.iinfo(each).max
    ):
        ids.astype(dtype).tofile("t.bin")
        train = TokenData("t.bin", dtype, 8).open(IN_ORDER).train
        assert train[np.array(0)]["x"].tolist() == ids[:8].tolist()


RANDOM = np.random.default_rng(0)
TEXTS = {
    "words": "".join(RANDOM.choice(["to", "be", "or", "not", " ", " ", "\n", "'s"], 9000)),
    "no spaces": "".join(RANDOM.choice([*"日本語の文"], 12_000)),
    "one number": "x" + "".join(RANDOM.choice([*"0123"], 12_000)),
    "one letter": "b" + "a" * 12_000,
}


def trained(style):
    """With the habits of GPT-2, of Llama 2 or of Llama 3."""
    trainers = pytest.importorskip("tokenizers.trainers")  # Release 1.0 cannot train.
    made = Tokenizer(models.BPE())
    if style == "prefix":
        made.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    elif style == "digits":
        made.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}| ?[^\d\s]+|\s+"), "isolated")
    else:
        made.pre_tokenizer = pre_tokenizers.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=120, max_token_length=9, show_progress=False)
    made.train_from_iterator([text[:400] for text in TEXTS.values()], trainer)
    return made


@pytest.mark.parametrize("style", ["bytes", "prefix", "digits"])
def test_long_text_is_tokenized_in_windows_with_the_ids_of_the_whole(style, monkeypatch):
    made = trained(style)
    made.save("tokenizer.json")
    monkeypatch.setattr(tokenizer, "_WINDOW", 1000)
    monkeypatch.setattr(tokenizer, "_OVERLAP", 200)
    monkeypatch.setattr("trainer.core.kits.language.data.text._PIECE", 777)
    lengths, encode = [], Subwords._encode
    monkeypatch.setattr(Subwords, "_encode", lambda *a: (lengths.append(len(a[1])), encode(*a))[1])
    for name, text in TEXTS.items():
        expected = made.encode(text).ids
        assert Subwords(made.to_str()).encode(text).tolist() == expected, name
        Path("t.txt").write_text(text)
        write_records("t.jsonl", [{"text": text}])
        for file in ("t.txt", "t.jsonl"):
            assert TextData(file, "tokenizer.json").open(IN_ORDER).train.tokens.tolist() == expected
    assert max(lengths) < 2300


def same_ids(one, other):
    return identity(one) == identity(other)


def test_tokenizers_are_the_same_if_their_ids_are():
    assert same_ids({"alphabet": "ab"}, {"definition": Characters("ab").definition})
    assert same_ids({}, {"definition": Bytes().definition})
    assert not same_ids({"alphabet": "ab"}, {"alphabet": "ba"})
    made = trained("prefix")
    stored = {"definition": made.to_str()}
    assert same_ids(stored, {"definition": made.to_str(pretty=True), "template": "?"})
    assert not same_ids(stored, {"definition": trained("digits").to_str()})
    assert not same_ids(stored, stored | {"amendments": {"normalizer": None}})
