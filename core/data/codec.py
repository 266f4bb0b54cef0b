"""A run's tokenizer and chat template together, as sampling and export need them."""

import json
from collections.abc import Mapping
from functools import cached_property

from trainer.core.data.template import Template
from trainer.core.data.tokenizer import StoredTokenizer, load_tokenizer
from trainer.core.protocols.data import DataSchema
from trainer.core.protocols.text import TextCodec


class StoredCodec(TextCodec):
    def __init__(self, schema: DataSchema) -> None:
        self._encoder = schema.encoder
        self.context = schema.spec.example["x"].shape[-1]
        self.is_chat = bool(self._encoder.get("turns"))

    @cached_property
    def tokenizer(self) -> StoredTokenizer:
        return load_tokenizer(self._encoder)

    def prompt(self, text: str, chat: bool, system: str | None = None) -> list[int]:
        if chat:
            messages = [{"role": "system", "content": system}] if system else []
            messages.append({"role": "user", "content": text})
            tokens = self.encode(Template(self._encoder).render(messages, True))
        else:
            tokens = [*self.tokenizer.opening, *self.encode(text)]
        return tokens or [self.tokenizer.separator]

    def files(self) -> Mapping[str, str]:
        """In a form that transformers 4 and 5 both read."""
        special = dict(self._encoder.get("special", {}))
        if (end := self.tokenizer.end_token) is not None:
            special.setdefault("eos_token", self.tokenizer.decode([end]))
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            **special,
            **({"chat_template": self._encoder["template"]} if "template" in self._encoder else {}),
        }
        return {
            "tokenizer.json": self.tokenizer.definition,
            "tokenizer_config.json": json.dumps(settings, indent=1) + "\n",
        }
