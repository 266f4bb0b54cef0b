"""A stored language model, ready to write."""

from collections.abc import Iterator, Sequence

import jax

from trainer.config.errors import InputError
from trainer.core.engine.host import notices
from trainer.core.engine.inference.trained import TrainedModel, text_codec
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.protocols.text import SamplingParams, TextCodec
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.kits.language.tasks import sampling
from trainer.core.kits.language.tasks.generation import Generator, Sampler


def codec_of(run: StoredRun) -> TextCodec:
    if codec := text_codec(run):
        return codec
    advice = " To run a hook, add --hook 0 --out FOLDER." if run.recipe.eval.hooks else ""
    raise InputError(f"{run.folder.path} was not trained on text, so it has no tokenizer.{advice}")


class Completer:
    def __init__(self, trained: TrainedModel, weights: Weights) -> None:
        self.codec = codec_of(trained.run)
        self._model = trained.network.bind(weights, jax.random.key(0), batched=True)
        self._is_pretrained = trained.recipe.is_pretrained

    def stream(self, prompt: list[int], how: SamplingParams) -> Iterator[list[int]]:
        """One prompt's answer as it grows."""
        keys = jax.random.key(how.seed)[None]
        grown = sampling.written(self._model, self._generator(how), [prompt], keys, how.tokens, 1)
        return (answer for (answer,) in grown)

    def answers(self, prompts: Sequence[list[int]], how: SamplingParams, chat: bool) -> list[str]:
        key = jax.random.key(how.seed)
        with notices.progress("Generating", len(prompts)) as done:
            found = sampling.answers(
                self._model, self._generator(how), prompts, key, how.tokens, done
            )
        return sampling.as_texts(self._model, self.codec, prompts, found, chat)

    def _generator(self, how: SamplingParams) -> Generator:
        sampler = Sampler(self.codec.size, how.temperature, how.top_k, how.top_p)
        return sampling.generator_for(self._model, self.codec, sampler, self._is_pretrained)
