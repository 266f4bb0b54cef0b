"""`sample`: text from a language model, or what one of a run's hooks shows."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax

from trainer.config.errors import InputError
from trainer.config.recipe import in_recipe
from trainer.core.engine.evaluation.hooks import run_hook
from trainer.core.engine.host import files
from trainer.core.engine.inference.scoring import chosen_state, scorer_of
from trainer.core.engine.inference.trained import TrainedModel
from trainer.core.engine.protocols.text import SamplingParams, TextCodec
from trainer.core.engine.storage.media import write_media
from trainer.core.engine.storage.outputs import check_empty_folder
from trainer.core.engine.storage.store import Store
from trainer.core.engine.storage.stored import Step, StoredRun


@dataclass(frozen=True)
class Question:
    prompt: str = ""
    chat: bool = False
    system: str | None = None


def sample_text(
    run: StoredRun,
    asked: Question,
    how: SamplingParams,
    weights: str | None,
    step: Step,
    stream: Callable[[str], None],
) -> dict[str, Any]:
    """The prompt continued or, in a chat, its answer. `stream` gets that text as it comes."""
    from trainer.core.kits.language.completing import Completer, codec_of

    codec = codec_of(run)
    if asked.system and not asked.chat:
        raise InputError("--system: a system message needs --chat.")
    ids = codec.prompt(asked.prompt, asked.chat, asked.system)
    trained, on_device = TrainedModel.load(run, weights, step)
    completer = Completer(trained, on_device)
    del on_device
    shown = [] if asked.chat else codec.encode(asked.prompt)
    text, written = _streamed(codec, shown, completer.stream(ids, how), stream)
    return {"text": text, "tokens": written, "step": trained.step}


def converse(
    run: StoredRun,
    system: str | None,
    questions: Iterable[str],
    how: SamplingParams,
    weights: str | None,
    step: Step,
    stream: Callable[[str], None],
) -> dict[str, Any]:
    """Answer each question in the light of all that was said before it."""
    from trainer.core.kits.language.completing import Completer, codec_of

    codec = codec_of(run)
    codec.prompt("Hello", True, system)  # What has no chat template is refused before anyone types.
    trained, on_device = TrainedModel.load(run, weights, step)
    completer = Completer(trained, on_device)
    del on_device
    messages: list[dict[str, object]] = [{"role": "system", "content": system}] if system else []
    for turn, question in enumerate(questions):
        messages.append({"role": "user", "content": question})
        own = replace(how, seed=(how.seed + turn) % 2**32)
        answer, _ = _streamed(codec, [], completer.stream(codec.ask(messages, True), own), stream)
        messages.append({"role": "assistant", "content": answer})
        stream("\n")
    return {"messages": messages, "step": trained.step}


def _streamed(
    codec: TextCodec, shown: list[int], grown: Iterable[list[int]], stream: Callable[[str], None]
) -> tuple[str, list[int]]:
    """Give `stream` the tokens `shown` and then a growing answer, as text."""
    stream(sent := codec.decode(shown))
    for written in grown:
        text = codec.decode(shown + [token for token in written if token not in codec.end_tokens])
        if not text.endswith("\ufffd"):  # The rest of a character may be in the next token.
            stream(text[len(sent) :])
            sent = text
    stream(text[len(sent) :])
    return text, written


def sample_hook(
    run: StoredRun,
    index: int,
    settings: Mapping[str, Any],
    seed: int,
    weights: str | None,
    step: Step,
    out: Path,
) -> dict[str, Any]:
    if index >= (count := len(run.recipe.eval.hooks or ())):
        raise InputError(f"--hook {index}: the run has {count} hook(s), which count from 0.")
    check_empty_folder(out)
    run.report_changes()
    table = f"eval.hooks.{index}."
    changes = {table + key.removeprefix(table): value for key, value in settings.items()}
    with in_recipe(run.source):
        scorer = scorer_of(run, run.step_of(step), changes=changes)
        name = weights or run.recipe.eval.weights
        state = run.folder.read(run.choose(step), partial(chosen_state, run, name, scorer))
        key = jax.random.key(seed)
        found = run_hook(scorer.hooks, index, scorer.model_and_task, state, scorer.data, key)
    numbers = {name: value for name, value in found.items() if isinstance(value, int | float)}
    write_media(Store(out), {name: v for name, v in found.items() if name not in numbers})
    files.write_json(out / "numbers.json", numbers)
    return {"out": out, "step": int(state.step), "files": Store(out).files(), "numbers": numbers}
