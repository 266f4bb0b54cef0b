"""`sample`: text from a language model, or what one of a run's hooks shows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax

from trainer.config.errors import InputError
from trainer.config.recipe import in_recipe
from trainer.core.commands.outputs import check_empty_folder
from trainer.core.host import files
from trainer.core.inference.scoring import chosen_state, scorer_of
from trainer.core.inference.trained import TrainedModel, text_codec
from trainer.core.loop.hooks import run_hook
from trainer.core.protocols.model import HasContext
from trainer.core.storage.media import write_media
from trainer.core.storage.store import Store
from trainer.core.storage.stored import Step, StoredRun
from trainer.core.tasks.sampling import Sampler, generate


@dataclass(frozen=True)
class Request:
    prompt: str = ""
    tokens: int = 200
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0
    chat: bool = False
    system: str | None = None


def sample_text(
    path: Path, asked: Request, weights: str | None, step: Step, stream: Callable[[str], None]
) -> dict[str, Any]:
    """The prompt continued or, in a chat, its answer. `stream` gets that text as it comes."""
    run = StoredRun.open(path)
    if not (codec := text_codec(run)):
        advice = " To run a hook, add --hook 0 --out FOLDER." if run.recipe.eval.hooks else ""
        raise InputError(
            f"{run.folder.path} was not trained on text, so it has no tokenizer.{advice}"
        )
    if asked.system and not asked.chat:
        raise InputError("--system: a system message needs --chat.")
    tokenizer = codec.tokenizer
    ids = codec.prompt(asked.prompt, asked.chat, asked.system)
    trained, on_device = TrainedModel.load(run, weights, step)
    key = jax.random.key(asked.seed)
    model = trained.network.bind(on_device, key, batched=True)
    context = codec.context
    del on_device
    if trained.recipe.model.arguments.get("pretrained") and isinstance(model, HasContext):
        context = model.context  # It has seen longer rows than this run's.
    sampler = Sampler(tokenizer.size, asked.temperature, asked.top_k, asked.top_p)
    shown = [] if asked.chat else codec.encode(asked.prompt)
    written = []
    text = tokenizer.decode(shown)
    stream(sent := text)
    for token in generate(model, ids, asked.tokens, context, sampler, key, codec.end_tokens):
        written.append(token)
        if token not in codec.end_tokens:
            text = tokenizer.decode(shown + written)
        if not text.endswith("\ufffd"):  # The rest of a character may be in the next token.
            stream(text[len(sent) :])
            sent = text
    stream(text[len(sent) :])
    return {"text": text, "tokens": written, "step": trained.step}


def sample_hook(
    path: Path,
    index: int,
    settings: Mapping[str, Any],
    seed: int,
    weights: str | None,
    step: Step,
    out: Path,
) -> dict[str, Any]:
    run = StoredRun.open(path)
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
    numbers = {name: value for name, value in found.items() if isinstance(value, float)}
    write_media(Store(out), {name: v for name, v in found.items() if name not in numbers})
    files.write_json(out / "numbers.json", numbers)
    return {"out": out, "step": int(state.step), "files": Store(out).files(), "numbers": numbers}
