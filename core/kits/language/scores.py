"""`choices` and `answers`: scores of a language model on a file of questions."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Annotated, Any, NamedTuple, Self

import jax
import numpy as np
from pydantic import AfterValidator

from trainer.config.errors import InputError, listing
from trainer.config.schema import Count, Regex
from trainer.core.engine.data.hashing import Hashes
from trainer.core.engine.data.inputs import known_encoding
from trainer.core.engine.protocols.data import Arrays
from trainer.core.engine.protocols.model import HasContext, Model, call_parameters
from trainer.core.engine.protocols.scores import Subject
from trainer.core.engine.protocols.spec import Batch
from trainer.core.engine.protocols.task import Metrics, Reward
from trainer.core.engine.protocols.text import Prompt, TextCodec
from trainer.core.kits.language.data import choices
from trainer.core.kits.language.data.chat_forms import Fields, Reading, check_fields, hash_messages
from trainer.core.kits.language.data.prompts import read_prompts
from trainer.core.kits.language.tasks import rewards, sampling
from trainer.core.kits.language.tasks.language import next_token_losses
from trainer.core.kits.supervised.statistics import clopper_pearson

Encoding = Annotated[str, AfterValidator(known_encoding)]
_PACKED_WIDTH = 256
_SHOWN = 5


class _Questions:
    """A file's records, each as `_read` makes it from the record and its prompt."""

    def __init__(self, path: str, encoding: str | None, fields: Fields | None) -> None:
        self._fields = fields
        self._questions = []
        self._names: dict[str, Any] = {}
        hashes = []
        for place, record, prompt in read_prompts(path, encoding, fields):
            try:
                self._questions.append(self._read(record, prompt))
                bare = self._without_choices(record)[0].question()
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            self._names |= record
            hashes.append([hash_messages(prompt), hash_messages(bare)])
        self._hashes = np.array(hashes)

    def check_fields(self, key: str) -> None:
        check_fields(self._fields, [self._names], key)

    def _read(self, record: dict[str, Any], prompt: Prompt) -> Any:
        raise NotImplementedError

    def _without_choices(self, record: dict[str, Any]) -> tuple[Reading, dict[str, Any]]:
        reading = Reading.of(record, self._fields)
        return reading, choices.take_choices(reading.fields)

    def __len__(self) -> int:
        return len(self._questions)

    def hashes(self) -> Hashes:
        """A question has been trained on if it was asked there, with its choices or without."""
        return Hashes(self._hashes[:, 0], aliases=self._hashes[:, 1])

    def only(self, wanted: np.ndarray) -> Self:
        some = copy.copy(self)
        some._questions = [self._questions[index] for index in np.flatnonzero(wanted)]
        some._hashes = self._hashes[wanted]
        return some


class _MultipleChoice(NamedTuple):
    """The tokens of the prompt and of each choice after it, and the choices' `lengths` as text."""

    prompt: list[int]
    choices: list[list[int]]
    lengths: list[int]
    answer: int


class Choices(_Questions):
    """Whether the right choice is the likeliest, as lm-evaluation-harness's `acc` and `acc_norm`.

    A choice follows text after a space, and a conversation as the start of the assistant's turn.
    """

    def __init__(
        self,
        path: str,
        chat: bool = False,
        fields: Fields | None = None,
        encoding: Encoding | None = None,
        *,
        tokenizer: TextCodec,
    ) -> None:
        self._chat = chat
        self._codec = tokenizer
        self.modes = {"accuracy": "max", "accuracy_norm": "max"}
        super().__init__(path, encoding, fields)

    def _read(self, record: dict[str, Any], prompt: Prompt) -> _MultipleChoice:
        reading, offered = self._without_choices(record)
        texts = [str(text) for text in offered.values()]
        if len(texts) < 2 or not all(texts):
            raise InputError('it needs "choices", a list of two or more texts that are not empty.')
        if reading.fields.keys().isdisjoint(choices.ANSWERS):
            raise InputError('it needs an "answer": an index from 0, a letter or a choice\'s text.')
        answer = list(offered).index(choices.take_label(reading.fields, offered))
        prompt = reading.question()
        # A token may span the joint, so the whole text is split, and then cut.
        if self._chat or not isinstance(prompt, str):
            self._codec.ask(prompt, True)  # It refuses what it cannot ask.
            asked = self._codec.before_reply(prompt)
            wholes = [self._codec.encode(asked + text) for text in ("", *texts)]
            shared = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*wholes, strict=False))
            before = [tokens[0] for tokens in shared]
            after = [whole[len(before) :] for whole in wholes[1:]]
        else:
            before = self._codec.ask(prompt.rstrip(), False)
            cut = len(self._codec.encode(prompt.rstrip()))
            after = [self._codec.encode(f"{prompt} {text}")[cut:] for text in texts]
        return _MultipleChoice(before, after, [len(text) for text in texts], answer)

    def score(self, subject: Subject) -> Metrics:
        results: dict[str, list[bool]] = {name: [] for name in self.modes}
        for question, found in zip(self._questions, self.log_probabilities(subject), strict=True):
            results["accuracy"].append(found.argmax() == question.answer)
            results["accuracy_norm"].append((found / question.lengths).argmax() == question.answer)
        return {"examples": len(self), **_shares(results)}

    def log_probabilities(self, subject: Subject) -> list[np.ndarray]:
        """For each question, those of its choices."""
        model = subject.model
        limit = model.context if isinstance(model, HasContext) else self._codec.context
        pairs = [(each.prompt, choice) for each in self._questions for choice in each.choices]
        if (longest := max(len(choice) for _, choice in pairs)) > limit:
            raise InputError(f"eval.sets: a choice has {longest} tokens. The model reads {limit}.")
        batch, owners = _rows(pairs, limit, "segments" in call_parameters(model))
        losses = subject.map(self._losses, batch)[owners >= 0]
        sums = -np.bincount(owners[owners >= 0], losses, len(pairs))
        return np.split(sums, np.cumsum([len(each.choices) for each in self._questions])[:-1])

    def _losses(self, model: Model, batch: Batch) -> jax.Array:
        return next_token_losses(model, batch, batch["y"], self._codec.size, False)


def _rows(
    pairs: Sequence[tuple[list[int], list[int]]], limit: int, packs: bool
) -> tuple[Arrays, np.ndarray]:
    """Rows of prompts and choices, and for each of the choices' tokens its pair's number, else -1.

    A prompt that is too long for the model loses its start.
    """
    sequences = [[*prompt, *choice][-limit - 1 :] for prompt, choice in pairs]
    width = max(max(map(len, sequences)) - 1, min(limit, _PACKED_WIDTH) if packs else 0)
    x, y, segments, owners = np.zeros((4, len(pairs), width), np.int32)
    row = -1
    end = width
    for number, (tokens, (_, choice)) in enumerate(zip(sequences, pairs, strict=True), 1):
        if not packs or end + len(tokens) - 1 > width:
            row += 1
            end = 0
        own = np.s_[row, end : end + len(tokens) - 1]
        end += len(tokens) - 1
        x[own] = tokens[:-1]
        y[own] = tokens[1:]
        segments[own] = number
        owners[row, end - len(choice) : end] = number
    batch = {"x": x, "y": y, "segments": segments} if packs else {"x": x, "y": y}
    return {name: array[: row + 1] for name, array in batch.items()}, owners[: row + 1] - 1


class Answers(_Questions):
    """Whether what the model writes, always taking its likeliest token, is the record's answer.

    Args:
        extract: Both are first cut down to its first match, or to that match's first group.
        metric: A function of the form of a reward, whose mean is logged under its name.
    """

    def __init__(
        self,
        path: str,
        tokens: Count = 64,
        extract: Regex | None = None,
        metric: Reward | None = None,
        chat: bool | None = None,
        fields: Fields | None = None,
        encoding: Encoding | None = None,
        *,
        tokenizer: TextCodec,
    ) -> None:
        self._tokens = tokens
        self._extract = extract
        self._metric = metric
        self._chat = tokenizer.is_chat if chat is None else chat
        self._codec = tokenizer
        super().__init__(path, encoding, fields)
        names = ["exact_match"] if all(right for _, right in self._questions) else []
        self.modes = dict.fromkeys([*names, rewards.name_of(metric)] if metric else names, "max")

    def _read(self, record: dict[str, Any], prompt: Prompt) -> tuple[dict[str, Any], list[str]]:
        self._codec.ask(prompt, self._chat)  # It refuses what it cannot ask.
        right = list(self._right_answers(record))
        if not (right or self._metric):
            raise InputError(f'it needs an "answer" or a "completion". It has: {listing(record)}.')
        return record | {"prompt": prompt}, [
            self._extracted(each) or each.strip() for each in right
        ]

    def _right_answers(self, record: dict[str, Any]) -> Iterator[str]:
        """That which training would teach, or each of a list of them."""
        reading = Reading.of(record, self._fields)
        given = reading.fields.get("answer", reading.fields.get("completion"))
        if isinstance(given, list) and all(type(each) in (str, int, float) for each in given):
            yield from map(str, given)
        elif reading.has_answer:
            yield reading.conversations(pairs=False)[0].messages[-1]["content"]

    def _extracted(self, text: str) -> str | None:
        if not self._extract:
            return text.strip()
        match = re.search(self._extract, text)
        return (match[min(match.re.groups, 1)] or "").strip() if match else None

    def score(self, subject: Subject) -> Metrics:
        records, right = zip(*self._questions, strict=True)
        prompts = [record["prompt"] for record in records]
        written = sampling.complete(
            subject.model,
            self._codec,
            prompts,
            jax.random.key(0),
            self._tokens,
            temperature=0,
            chat=self._chat,
            is_pretrained=subject.is_pretrained,
        )
        shown = zip(prompts[:_SHOWN], written, strict=False)
        metrics: Metrics = {"examples": len(self)}
        metrics["answers"] = "\n\n".join(f"> {prompt}\n{answer}" for prompt, answer in shown)
        if "exact_match" in self.modes:
            pairs = zip(map(self._extracted, written), right, strict=True)
            metrics |= _shares({"exact_match": [answer in wanted for answer, wanted in pairs]})
        if self._metric:
            values = rewards.scores(self._metric, records, written, "eval.sets: metric")
            metrics[rewards.name_of(self._metric)] = float(values.mean())
        return metrics


def _shares(results: Mapping[str, Sequence[bool]]) -> Metrics:
    """The share that is right, with its 95% interval."""
    metrics: Metrics = {}
    for name, are_right in results.items():
        metrics[name] = float(np.mean(are_right))
        metrics[f"{name}_interval"] = clopper_pearson(int(np.sum(are_right)), len(are_right))
    return metrics
