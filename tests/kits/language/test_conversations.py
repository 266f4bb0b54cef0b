"""From a published record to tokens and a mask, with no model."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import tokenizers
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from trainer import InputError
from trainer.core.engine.host import notices
from trainer.core.kits.language.data.chat import ChatData
from trainer.core.kits.language.data.conversations import Conversations
from trainer.core.kits.language.data.declared import read_tokenizer
from trainer.core.kits.language.data.template import PLAIN, Template
from trainer.core.kits.language.data.text import TextData
from trainer.core.kits.language.data.tokenizer import Bytes, Characters, load_tokenizer
from trainer.protocols import DataRequest

CALLS = (
    "{% for c in m.tool_calls %}"
    "({{ c.function.name }} {{ c.function.arguments | tojson }}){% endfor %}"
)
LISTED = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
ASK = "{{ '<assistant>' if add_generation_prompt }}"
# Each has a habit of some published templates.
TEMPLATES = {
    "plain": PLAIN,
    "thinking": LISTED + "{% for m in messages %}<{{ m.role }}>"
    "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content | trim }}"
    + CALLS
    + "<end>{% endfor %}"
    + ASK
    + "{{ '<eof>' if not add_generation_prompt }}",
    "moving system": "{% set s = messages[0].content if messages[0].role == 'system' else '' %}"
    + LISTED
    + "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "[{{ s if loop.last }} {{ m.content }}]{% elif m.role == 'tool' %}[R {{ m.content }}]"
    "{{ raise_exception('id') if m.tool_call_id | length != 9 }}{% else %}{{ m.content }}"
    + CALLS
    + "{% for c in m.tool_calls %}{{ raise_exception('id') if c.id | length != 9 }}{% endfor %}"
    "<end>{% endif %}{% endfor %}",
    "no system, arguments as text": LISTED + "{% for m in messages %}<{{ m.role }}>"
    "{{ raise_exception('no system') if m.role == 'system' }}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    "<end>{% endfor %}" + ASK,
    "blocks": LISTED + "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}" + CALLS + "<end>{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}{% endfor %}",
}
SIMPLE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}.{% endfor %}" + ASK


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def shown(record, template=SIMPLE, pairs=False, fields=None, may_drop=None, **encoder):
    """Each conversation with brackets around what is trained on, and what the user is told."""
    reader = Conversations({"template": template, "turns": True, **encoder}, fields, may_drop)
    texts = []
    for tokens, trained in reader.encode(record, pairs):
        parts = np.split(tokens, np.flatnonzero(np.diff(trained, prepend=False)))
        words = [reader.tokenizer.decode(part.tolist()) for part in parts]
        texts.append("".join(f"⟦{w}⟧" if n % 2 else w for n, w in enumerate(words)))
    with notices.recording() as told:
        reader.report()
    return *texts, " ".join(message for _, message in told)


@pytest.mark.parametrize("name", TEMPLATES)
@given(
    system=st.booleans(),
    turns=st.lists(
        st.tuples(st.integers(0, 2), st.booleans(), st.booleans()), min_size=1, max_size=4
    ),
    padding=st.sampled_from(["", " ", "\n", "é<b>"]),
)
@pytest.mark.sampled(1)
def test_every_part_is_in_the_text_and_only_the_assistants_in_the_loss(
    name, system, turns, padding
):
    parts = {}

    def part(is_trained):
        parts[f"w{len(parts)}w"] = is_trained
        return [*parts][-1]

    messages = [say("system", part(False))] if system else []
    for calls, has_words, counts in turns:
        messages.append(say("user", padding + part(False) + padding))
        for _ in range(calls):
            function = {"name": part(True), "arguments": json.dumps({"a": part(True)})}
            call = {"id": "call_1", "type": "function", "function": function}
            messages.append(say("assistant", part(True) if has_words else None, tool_calls=[call]))
            messages.append(say("tool", part(False), tool_call_id="call_1"))
        messages.append(say("assistant", padding + part(counts) + padding, weight=int(counts)))
    tools = [{"type": "function", "function": {"name": part(False)}}]
    text, _ = shown({"messages": messages, "tools": tools}, TEMPLATES[name])
    trained = "".join(re.findall("⟦(.*?)⟧", text, re.S))
    assert {word: word in trained for word in parts if word in text} == parts
    assert not re.search(r'None|\\"|<user|<assistant|<tool|\[', trained)


HI, YO, NO = say("user", "hi"), say("assistant", "yo"), say("assistant", "no")
SHARED = [{"from": "system", "value": "S"}, {"from": "Human", "value": "hi"}]
FORMS = [
    {"messages": [say("system", "S"), HI, YO], "tools": None},
    {"messages": [say("developer", "S"), say("user", [{"type": "text", "text": "hi"}]), YO]},
    {"messages": json.dumps([HI, YO | {"tool_calls": None, "name": None}]), "system": "S"},
    {"conversations": [*SHARED, {"from": "gpt", "value": "yo", "weight": None}]},
    {"instruction": "hi", "input": "", "output": "yo", "system": "S"},
    {"Question": "hi", "Response": "yo", "system_prompt": "S"},
    {"prompt": "hi", "completion": [say("system", "S"), HI, YO]},
]
PAIRS = [
    {"system": "S", "prompt": "hi", "chosen": "yo", "rejected": "no"},
    {"system": "S", "prompt": "hi", "chosen": [HI, YO], "rejected": [HI, NO]},
    {
        "system": "S",
        "chosen": "\n\nHuman: hi\n\nAssistant: yo",
        "rejected": "\n\nHuman: hi\n\nAssistant: no",
    },
    {"system": "S", "instruction": "hi", "input": None, "chosen": "yo", "rejected": "no"},
    {"conversations": SHARED, "chosen": {"from": "gpt", "value": "yo"}, "rejected": NO},
    {
        "input": {"messages": [say("system", "S"), HI]},
        "preferred_output": [YO],
        "non_preferred_output": [NO],
    },
]


def test_every_published_form_gives_the_same_text():
    text = "<system>S.<user>hi.<assistant>⟦yo.⟧"
    assert [shown(record) for record in FORMS] == [(text, "")] * len(FORMS)
    both = text, text.replace("yo", "no"), ""
    assert [shown(record, pairs=True) for record in PAIRS] == [both] * len(PAIRS)
    alpaca = {"instruction": "hi", "input": "all", "output": "yo", "history": [["a", "b"]]}
    assert shown(alpaca)[0] == "<user>a.<assistant>b.<user>hi\n\nall.<assistant>⟦yo.⟧"
    several = {"prompt": "hi", "completion": [NO, say("tool", {"a": 1}), YO]}
    assert shown(several)[0] == '<user>hi.<assistant>⟦no.⟧<tool>{"a": 1}.<assistant>⟦yo.⟧'


def test_what_does_not_reach_the_text_is_refused_and_a_dropped_turn_is_not_trained():
    picture = say("user", [{"type": "image_url"}, {"type": "text", "text": "hi"}])
    call = say("assistant", None, function_call={"name": "f"})
    thought = say("assistant", "<think>hm</think>yo")
    record = {"id": 7, "messages": [picture, call, thought], "functions": '[{"name": "f"}]'}
    template = SIMPLE.replace("m.content", "m.content.split('</think>')[-1]")
    parts = ["media", "reasoning", "tool_calls", "tools"]
    for part in parts:
        with pytest.raises(InputError, match=re.escape(f"data.may_drop = {json.dumps(parts)}")):
            shown(record, template, may_drop=set(parts) - {part})
    text, told = shown(record, template, may_drop=parts)
    assert text == "<user>hi.<assistant>.<assistant>⟦yo.⟧"
    assert "'id' in 1 conversation" in told
    with_tools, _ = shown(record, may_drop=["media"], tool_template=PLAIN)
    assert with_tools.startswith('Tools:\n[{"name": "f"}]')
    with pytest.raises(InputError, match="its context cannot reach"):
        shown({"question": "hi", "context": ["a passage"], "answer": "yo"})
    assert shown({"messages": [HI, YO]}, SIMPLE.replace("m.content", "m.content | title"))[0] == (
        "<user>Hi.<assistant>⟦Yo.⟧"
    )


@pytest.mark.parametrize(
    "record",
    [
        {"choices": ["no", "yes"], "answer": 1},
        {"choices": '["no", "yes"]', "answer": "1.0"},
        {"choices": ["no", "yes"], "gold": 1},
        {"options": ["no", "yes"], "answer": "(b)"},
        {"options": {"A": "no", "B": "yes"}, "answer": "yes"},
        {"endings": ["no", "yes"], "label": "1"},
        {"choices": {"text": ["no", "yes"], "label": ["A", "B"]}, "answerKey": "B"},
    ],
)
def test_the_choices_are_shown_and_the_right_one_is_the_reply(record):
    expected = "<user>Well?\nA. no\nB. yes\n.<assistant>⟦B. yes.⟧", ""
    assert shown({"question": "Well?", **record}) == expected
    assert shown({"messages": [say("user", "Well?")], **record}) == expected
    assert shown({"question": "Well?\nA. no\nB. yes\n", **record}) == expected


def test_an_answer_that_fits_no_choice_or_two_is_refused_until_its_kind_is_named():
    record = {"question": "?", "choices": ["1", "2", "0"]}
    assert "⟦B. 2.⟧" in shown(record | {"answer": 1})[0]
    for answer in ("1", 3, "D"):
        with pytest.raises(InputError, match=r"data\.fields\.gold"):
            shown(record | {"answer": answer})
    assert "⟦B. 2.⟧" in shown(record | {"answer": "1"}, fields={"gold": "answer"})[0]
    assert "⟦A. 1.⟧" in shown(record | {"answer": "1"}, fields={"completion": "answer"})[0]
    assert "C. 0\n.<assistant>⟦It is two.⟧" in shown(record | {"answer": "It is two"})[0]
    columns = {"question": "?", "A": "x", "B": "y", "C": "z", "answer": "C"}
    assert shown(columns)[0] == "<user>?\nA. x\nB. y\nC. z\n.<assistant>⟦C. z.⟧"


def test_the_work_grows_in_proportion_to_the_turns(monkeypatch):
    work = []
    render, encode = Template.with_blocks, Bytes.encode
    monkeypatch.setattr(Template, "with_blocks", lambda *a: (work.append(len(a[1])), render(*a))[1])
    monkeypatch.setattr(Bytes, "encode", lambda *a: (work.append(len(a[1]) / 10), encode(*a))[1])

    def cost(turns):
        work.clear()
        shown({"messages": [HI, *[YO, say("tool", "7")] * turns, *[YO, HI] * turns]})
        return sum(work)

    assert cost(200) < 2.1 * cost(100)


def test_a_token_is_trained_if_it_holds_any_of_the_answer():
    vocabulary = [*"<>.abehinorstuy ", "> ", "> y", " y", ".<"]
    model = tokenizers.models.BPE(
        {token: n for n, token in enumerate(vocabulary)}, [(" ", "y"), (">", " "), (".", "<")]
    )
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.decoder = tokenizers.decoders.Fuse()
    template = SIMPLE.replace(">", "> ")
    text, _ = shown({"messages": [HI, YO, HI, NO]}, template, definition=tokenizer.to_str())
    assert text == "<user> hi.<assistant>⟦ yo.<⟧user> hi.<assistant> ⟦no.⟧"


def containers(records):
    lines = "\n".join(map(json.dumps, records)).encode()
    array = json.dumps(records, indent=1).encode()
    names = {name: None for record in records for name in record}
    pyarrow.parquet.write_table(pa.Table.from_pylist([names | r for r in records]), "table.data")
    contents = {
        "a.jsonl": lines,
        "b.txt": lines,
        "c.json": array,
        "d.json.gz": gzip.compress(lines),
    }
    contents["e.jsonl.zst"] = zstandard.compress(lines[:9]) + zstandard.compress(lines[9:])
    for name, content in contents.items():
        Path(name).write_bytes(content)
    return [*contents, "table.data"]


def test_every_container_gives_the_same_tokens(sh):
    calls = [{"function": {"name": "f", "arguments": {key: 1}}} for key in "ab"]
    chats = [{"messages": [HI, say("assistant", None, tool_calls=calls)]}, {"messages": [HI, YO]}]
    for name in containers(chats):
        data = ChatData(name, context=200, pack=False).open(DataRequest())
        first = data.show({key: a[0] for key, a in data.train[np.arange(1)].items()})
        assert re.findall(r'"arguments": (\{.*?\})', first) == ['{"a": 1}', '{"b": 1}'], name
        assert "None" not in first
    for name in containers([{"text": "ab", "id": 1}, {"text": "cd"}]):
        data = TextData(name, "bytes", 2).open(DataRequest(split="order"))
        assert bytes(data.train.tokens.tolist()) == b"ab\ncd", name


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.float32])
def test_bytes_that_are_not_text_are_refused(sh, dtype):
    np.random.default_rng(0).integers(0, 65, 5000).astype(dtype).tofile("train.bin")
    for kind in (TextData, ChatData):
        with pytest.raises(InputError, match="does not hold text"):
            kind("train.bin").open(DataRequest(split="order"))


def test_a_tokenizers_other_files_amend_it_as_in_transformers(sh):
    parts = json.loads(Characters("▁ab").definition)
    prepend = {"type": "Prepend", "prepend": "▁"}
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    parts["normalizer"] = {"type": "Sequence", "normalizers": [prepend, replace]}
    Path("tokenizer.json").write_text(json.dumps(parts))
    config = {
        "added_tokens_decoder": {"3": {"content": "<s>", "special": True}},
        "eos_token": "</s>",
    }
    Path("generation_config.json").write_text('{"eos_token_id": [4, 3]}')
    for more, ids in (
        ({}, [3, 0, 1, 0, 2, 4]),
        ({"tokenizer_class": "LlamaTokenizer"}, [3, 1, 0, 2, 4]),
    ):
        Path("tokenizer_config.json").write_text(json.dumps(config | more))
        encoder = read_tokenizer(str(Path.cwd()), None)
        assert load_tokenizer(encoder).encode("<s>a b</s>").tolist() == ids
    Path("t.txt").write_text("a b a b")
    codec = TextData("t.txt", str(Path.cwd()), 2).open(DataRequest(split="order")).text_codec
    assert codec.end_tokens == [4, 3]
    assert json.loads(codec.files()["generation_config.json"]) == {"eos_token_id": [4, 3]}
