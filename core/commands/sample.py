"""`sample`: text from a language model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from trainer.config.errors import InputError
from trainer.core.runs.stored import Step, StoredRun
from trainer.core.runs.trained import TrainedModel, data_kind
from trainer.core.tasks.sampling import Choice, generate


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
    if not hasattr(data := data_kind(run), "writing"):
        raise InputError(f"{run.folder.path} was not trained on text, so it has no tokenizer.")
    if asked.system and not asked.chat:
        raise InputError("--system: a system message needs --chat.")
    writing = data.writing(run.data_schema)
    tokenizer, ids = writing.tokenizer, writing.prompt(asked.prompt, asked.chat, asked.system)
    trained, on_device = TrainedModel.load(run, weights, step)
    key = jax.random.key(asked.seed)
    model, context = trained.network.bind(on_device, key, batched=True), writing.context
    del on_device
    if trained.recipe.model.arguments.get("pretrained"):  # It has seen longer rows than this run's.
        context = getattr(model, "context", context)
    choice = Choice(tokenizer.size, asked.temperature, asked.top_k, asked.top_p)
    shown, written = [] if asked.chat else ids[len(tokenizer.opening) :], []
    text = tokenizer.decode(shown)
    stream(sent := text)
    for token in generate(
        model, ids or [tokenizer.separator], asked.tokens, context, choice, key, tokenizer.end_token
    ):
        written.append(token)
        if token != tokenizer.end_token:
            text = tokenizer.decode(shown + written)
        if not text.endswith("\ufffd"):  # The rest of a character may be in the next token.
            stream(text[len(sent) :])
            sent = text
    stream(text[len(sent) :])
    return {"text": text, "tokens": written, "step": trained.step}
