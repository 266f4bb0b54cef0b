"""Compare the ids and masks of conversations with those of `transformers`, for real chat templates.

    python scripts/check_templates.py [NAME ...]

It needs `transformers` and TRL, which ships the templates of many models. For most it also has a
variant that marks the assistant's turns, from which `transformers` makes a mask. trainer gets the
model's own template, without those marks. Both get one tokenizer, with the template's tags added.
"""

import itertools
import json
import re
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from trainer.config.errors import InputError
from trainer.core.kits.language.data.conversations import Conversations
from trainer.core.kits.language.data.declared import read_tokenizer

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = "llama3 llama3_1 llama3_2 qwen2_5 qwen3 mistral gemma gemma3 phi3 phi3_5 phi4 phi4_mini"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOL = {"name": "weather", "description": "The forecast", "parameters": PARAMETERS}
CALL = {"id": "abc123xyz", "type": "function"}
CALL["function"] = {"name": "weather", "arguments": {"city": "Zürich"}}


def conversation(system: bool, tools: bool, turns: int) -> dict[str, Any]:
    messages = [{"role": "system", "content": "Be brief."}] if system else []
    for turn in range(turns):
        messages.append({"role": "user", "content": f"Will it rain on day {turn}? 🌧"})
        if tools:
            messages.append({"role": "assistant", "content": "", "tool_calls": [CALL]})
            messages.append({"role": "tool", "content": "12 mm", "tool_call_id": CALL["id"]})
        messages.append({"role": "assistant", "content": f"Yes, on day {turn}.\n\nTake a coat."})
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": TOOL}] if tools else None,
    }


def compare(name: str, folder: Path) -> list[str]:
    template = (TEMPLATES / f"{name}.jinja").read_text()
    marked = (TEMPLATES / f"{name}_training.jinja").read_text()
    peer = AutoTokenizer.from_pretrained(TOKENIZER, bos_token="<s>", eos_token="</s>")
    peer.add_tokens(sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>|</?think>", template))), True)
    peer.chat_template = template
    peer.save_pretrained(folder)
    ours = Conversations(read_tokenizer(str(folder), None) | {"turns": True})
    results = []
    for case in itertools.product((False, True), (False, True), (1, 3)):
        record = conversation(*case)
        given = {"conversation": record["messages"], "tools": record["tools"], "return_dict": True}
        try:
            ids = peer.apply_chat_template(**given)["input_ids"]
        except Exception:
            results.append("refused by transformers")
            continue
        try:
            ((tokens, trained),) = ours.encode(json.loads(json.dumps(record)), False)
        except InputError as error:
            results.append(f"FAILED {case}: {error}")
            continue
        theirs = peer.apply_chat_template(
            **given, chat_template=marked, return_assistant_tokens_mask=True
        )
        mask = np.array(theirs["assistant_masks"], bool)
        if tokens.tolist() != ids:
            results.append(f"FAILED {case}: other ids")
        elif theirs["input_ids"] != ids:
            results.append("same ids; TRL's variant writes another text")
        elif (mask == trained).all():
            results.append("same ids and mask")
        else:
            more, fewer = (
                sorted({peer.decode(t) for t in tokens[a & ~b]})
                for a, b in ((trained, mask), (mask, trained))
            )
            results.append(f"same ids; only we train on {more}, and only they on {fewer}")
    return results


def main() -> None:
    failed = False
    for name in sys.argv[1:] or NAMES.split():
        with tempfile.TemporaryDirectory() as folder:
            results = compare(name, Path(folder))
        print(name, *(f"{results.count(r)} {r}" for r in dict.fromkeys(results)), sep="\n    ")
        failed |= any(result.startswith("FAILED") for result in results)
    sys.exit(failed)


if __name__ == "__main__":
    main()
