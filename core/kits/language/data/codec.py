"""A run's tokenizer and chat template together, as sampling and export need them."""

import json
from collections.abc import Collection, Mapping
from functools import cache, cached_property, partial
from typing import Any

from trainer.core.engine.protocols.data import DataSchema
from trainer.core.engine.protocols.text import Prompt, TextCodec
from trainer.core.kits.language.data.chat_forms import Conversation, check_nothing_lost
from trainer.core.kits.language.data.chat_spans import render, render_prompt
from trainer.core.kits.language.data.template import Template
from trainer.core.kits.language.data.tokenizer import StoredTokenizer, load_tokenizer

_REPLY = "\ue000"


class StoredCodec(TextCodec):
    def __init__(
        self,
        schema: DataSchema,
        context: int | None = None,
        may_drop: Collection[str] | None = None,
    ) -> None:
        self._encoder = schema.encoder
        self._may_drop = may_drop
        self._template = cache(partial(Template, schema.encoder))
        self.context = context or schema.spec.example["x"].shape[-1]
        self.is_chat = bool(self._encoder.get("turns"))

    @cached_property
    def tokenizer(self) -> StoredTokenizer:
        return load_tokenizer(self._encoder)

    @cached_property
    def end_tokens(self) -> list[int]:
        """The tokenizer's own, the pretrained model's, and the one with which a turn ends."""
        ends = [*super().end_tokens, *self._encoder.get("ends", ())]
        if self.is_chat:
            added = self.tokenizer.added
            after = self.encode(self._template(False).after_answer)
            ends += [t for t in after if t in added and self.tokenizer.decode([t]).strip()][:1]
        return list(dict.fromkeys(ends))

    def prompt(self, text: str, chat: bool, system: str | None = None) -> list[int]:
        if chat:
            messages: Any = [{"role": "system", "content": system}] if system else []
            messages.append({"role": "user", "content": text})
            tokens = self.ask(messages, chat)
        else:
            tokens = [*self.tokenizer.opening, *self.encode(text)]
        return tokens or [self.tokenizer.separator]

    def ask(self, prompt: Prompt, chat: bool) -> list[int]:
        if isinstance(prompt, str) or not (chat or "template" in self._encoder):
            return super().ask(prompt, chat)
        tools = prompt[0].get("tools") if prompt else None
        rendered = render_prompt(self._template(bool(tools)), prompt, tools)
        check_nothing_lost(rendered.lost, self._may_drop)
        return self.encode(rendered.text)

    def before_reply(self, prompt: Prompt) -> str:
        """As in training, where a template may put a space or an empty thought before the reply."""
        messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        tools = messages[0].get("tools")
        messages = [*messages, {"role": "assistant", "content": _REPLY}]
        answered = Conversation(messages, [False] * len(messages), tools, False)
        return render(self._template(bool(tools)), answered).text.rpartition(_REPLY)[0]

    def files(self) -> Mapping[str, str]:
        """In a form that transformers 4 and 5 both read."""
        special = dict(self._encoder.get("special", {}))
        if (end := self.tokenizer.end_token) is not None:
            special.setdefault("eos_token", self.tokenizer.decode([end]))
        settings: dict[str, object] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            **special,
        }
        if template := self._encoder.get("template"):
            settings["chat_template"] = template
        if for_tools := self._encoder.get("tool_template"):
            named = {"default": template, "tool_use": for_tools}
            settings["chat_template"] = [{"name": n, "template": t} for n, t in named.items()]
        generation = dict(self._encoder.get("generation", {}))
        generation.pop("_from_model_config", None)  # With it, config.json could overrule this.
        generation |= {"eos_token_id": self.end_tokens} if self.end_tokens else {}
        generation |= {"bos_token_id": self.tokenizer.opening[0]} if self.tokenizer.opening else {}
        return {
            "tokenizer.json": self.tokenizer.definition,
            "tokenizer_config.json": json.dumps(settings, indent=1) + "\n",
            "generation_config.json": json.dumps(generation, indent=1) + "\n",
        }
