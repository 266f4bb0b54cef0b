"""A run's tokenizer and chat template together, as sampling and export need them."""

from functools import cached_property
from typing import Any

from trainer.core.data.template import Template
from trainer.core.data.tokenizer import Tokenizer, load_tokenizer
from trainer.core.protocols.data import DataSchema


class Writing:
    """Turns prompts into tokens.

    Attributes:
        context: The length of the rows that the run trained on.
        is_chat: Whether it trained on conversations.
    """

    def __init__(self, schema: DataSchema) -> None:
        self._encoder, self.context = schema.encoder, schema.spec.example["x"].shape[-1]
        self.is_chat = bool(self._encoder.get("turns"))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._encoder)

    def prompt(self, text: str, chat: bool, system: str | None = None) -> list[int]:
        if not chat:
            return [*self.tokenizer.opening, *self.tokenizer.encode(text).tolist()]
        messages = [{"role": "system", "content": system}] * bool(system) + [
            {"role": "user", "content": text}
        ]
        return self.tokenizer.encode(Template(self._encoder).render(messages, True)).tolist()

    def settings(self) -> dict[str, Any]:
        """The content of a tokenizer_config.json that transformers 4 and 5 both read."""
        special, end = dict(self._encoder.get("special", {})), self.tokenizer.end_token
        if end is not None:
            special.setdefault("eos_token", self.tokenizer.decode([end]))
        return {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            **special,
            **({"chat_template": self._encoder["template"]} if "template" in self._encoder else {}),
        }
