"""`sample`: text from a language model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from trainer.config.errors import InputError
from trainer.core.inference.trained import TrainedModel, text_codec
from trainer.core.protocols.model import HasContext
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
        raise InputError(f"{run.folder.path} was not trained on text, so it has no tokenizer.")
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
