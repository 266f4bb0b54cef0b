"""From one record of a chat file to its tokens, with those marked that are trained on."""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from trainer.config.errors import InputError, listing
from trainer.core.engine.host import notices
from trainer.core.kits.language.data import chat_spans
from trainer.core.kits.language.data.chat_forms import (
    Conversation,
    Fields,
    Reading,
    check_nothing_lost,
)
from trainer.core.kits.language.data.chat_spans import Rendered
from trainer.core.kits.language.data.template import Spans, Template
from trainer.core.kits.language.data.tokenizer import load_tokenizer

_USED = {"role", "content", "tool_calls", "weight", "train", "reasoning_content"}
_COMPARED_TOKENS = 8  # How far back from a cut the tokens may differ from those of the whole text.


class Conversations:
    """It counts the fields that do not reach the text. Two arguments are keys of [data]."""

    def __init__(
        self,
        encoder: Mapping[str, Any],
        fields: Fields | None = None,
        may_drop: Collection[str] | None = None,
    ) -> None:
        self._encoder = encoder
        self._fields = fields
        self._may_drop = may_drop
        self._template = cache(partial(Template, encoder))
        self.tokenizer = load_tokenizer(encoder)
        self._unused: Counter[str] = Counter()

    def encode(self, record: Any, pairs: bool) -> list[tuple[np.ndarray, np.ndarray]]:
        """The tokens and the marks of its conversation or, with `pairs`, of its two."""
        reading = Reading.of(record, self._fields)
        conversations = reading.conversations(pairs)
        rendered = list(map(self._render, conversations))
        lost = reading.lost.union(*(each.lost for each in rendered))
        check_nothing_lost(lost, self._may_drop)
        others = dict(reading.fields)
        for message in (message for each in conversations for message in each.messages):
            others |= {name: value for name, value in message.items() if name not in _USED}
        text = "".join(each.text for each in rendered)
        self._unused.update(n for n, v in others.items() if not (isinstance(v, str) and v in text))
        return [self._tokens(each.text, each.spans) for each in rendered]

    def report(self) -> None:
        if unused := [f"{name!r} in {records:,}" for name, records in sorted(self._unused.items())]:
            notices.say(f"Fields that the model does not see: {listing(unused)} conversation(s).")

    def _render(self, conversation: Conversation) -> Rendered:
        if self._encoder["turns"] or not conversation.is_plain:
            return chat_spans.render(self._template(bool(conversation.tools)), conversation)
        *earlier, answer = (message["content"] for message in conversation.messages)
        end = self._encoder.get("special", {}).get("eos_token", "")
        prompt = self.tokenizer.decode(list(self.tokenizer.opening)) + "\n\n".join(earlier)
        text = prompt + answer.removesuffix(end) + end
        return Rendered(
            text, [(len(prompt), len(text))], {"tools"} if conversation.tools else set()
        )

    def _tokens(self, text: str, spans: Spans) -> tuple[np.ndarray, np.ndarray]:
        """A token that straddles the edge of a span is trained on."""
        try:
            text.encode()
        except UnicodeError:
            raise InputError(
                "it holds half of a surrogate pair, which is not a character."
            ) from None
        tokens = self.tokenizer.encode(text)
        edges = self._edges(text, tokens, [place for span in spans for place in span])
        trained = np.zeros(len(tokens), bool)
        for (first, _), (last, straddles) in zip(edges[::2], edges[1::2], strict=True):
            trained[first : last + straddles] = True
        return tokens, trained

    def _edges(self, text: str, tokens: np.ndarray, places: list[int]) -> list[tuple[int, bool]]:
        """For each place, the number of tokens before it, and whether the next one straddles it.

        Not every version of `tokenizers` gives offsets. So each stretch of the text is encoded
        after the one before it, which tells how many tokens it adds.
        """
        edges = []
        count = start = middle = 0
        for place in places:
            own = self.tokenizer.encode(text[start:place])
            count += len(own) - len(self.tokenizer.encode(text[start:middle]))
            first = max(count - min(_COMPARED_TOKENS, len(own) - bool(start)), 0)
            last = own[len(own) - (count - first) :].tolist()
            before, straddles = self._covered(
                last, tokens[first : count + _COMPARED_TOKENS].tolist()
            )
            edges.append((first + before, straddles))
            if place > middle:
                start = middle
                middle = place
        return edges

    def _covered(self, cut: list[int], whole: list[int]) -> tuple[int, bool]:
        """How many of `whole` lie within the text of `cut`, and whether one more lies partly so."""
        if whole[: len(cut)] == cut:
            return len(cut), False
        length = len(self.tokenizer.decode(cut))
        ends = [len(self.tokenizer.decode(whole[:count])) for count in range(len(whole) + 1)]
        count = max(count for count, end in enumerate(ends) if end <= length)
        return count, ends[count] < length
