"""The ids and loss masks of conversations beside those of `transformers`, for real templates.

TRL ships the templates of many models, and a variant of each that marks the assistant's turns, from
which `transformers` makes a mask. trainer gets the model's own template, without those marks.
"""

import copy
import itertools
import re
from pathlib import Path

import jinja2
import pytest

from trainer import InputError
from trainer.core.kits.language.data.conversations import Conversations
from trainer.core.kits.language.data.declared import read_tokenizer

NAMES = "llama3 llama3_1 llama3_2 qwen2_5 qwen3 mistral gemma gemma3 phi3 phi3_5 phi4 phi4_mini"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOL = {"name": "weather", "description": "The forecast", "parameters": PARAMETERS}
CALL = {"id": "abc123xyz", "type": "function"}
CALL["function"] = {"name": "weather", "arguments": {"city": "Zürich"}}


def conversation(system, tools, turns):
    messages = [{"role": "system", "content": "Be brief."}] if system else []
    for turn in range(turns):
        messages.append({"role": "user", "content": f"Will it rain on day {turn}? 🌧"})
        if tools:
            messages.append({"role": "assistant", "content": "", "tool_calls": [CALL]})
            messages.append({"role": "tool", "content": "12 mm", "tool_call_id": CALL["id"]})
        messages.append({"role": "assistant", "content": f"Yes, on day {turn}.\n\nTake a coat."})
    return messages, [{"type": "function", "function": TOOL}] if tools else None


@pytest.mark.parity
@pytest.mark.parametrize("name", NAMES.split())
def test_ids_and_masks_are_those_of_transformers(online, tmp_path, name):
    templates = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"
    template, marked = ((templates / f"{name}{end}.jinja").read_text() for end in ("", "_training"))
    load = pytest.importorskip("transformers").AutoTokenizer.from_pretrained
    peer = load(TOKENIZER, bos_token="<s>", eos_token="</s>")
    peer.add_tokens(sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>|</?think>", template))), True)
    peer.chat_template = template
    peer.save_pretrained(tmp_path)
    ours = Conversations(read_tokenizer(str(tmp_path), None) | {"turns": True})
    masks = 0
    for system, has_tools, turns in itertools.product((False, True), (False, True), (1, 3)):
        messages, tools = conversation(system, has_tools, turns)
        record = copy.deepcopy({"messages": messages, "tools": tools})
        try:
            ids = peer.apply_chat_template(messages, tools, return_dict=False)
        except jinja2.TemplateError:
            continue  # The template itself refuses this conversation.
        if has_tools and TOOL["description"] not in peer.decode(ids):
            with pytest.raises(InputError, match="cannot reach the model"):
                ours.encode(record, False)
            continue
        ((tokens, trained),) = ours.encode(record, False)
        assert tokens.tolist() == ids
        learned = peer.decode(tokens[trained])
        assert learned.count("Take a coat.") == turns
        assert not re.search("Be brief|Will it rain|12 mm", learned)
        theirs = peer.apply_chat_template(
            messages, tools, chat_template=marked, return_assistant_tokens_mask=True
        )
        if theirs["input_ids"] == ids:  # Qwen3's variant writes earlier turns in another way.
            assert trained.tolist() == list(map(bool, theirs["assistant_masks"]))
            masks += 1
    assert masks >= 2
