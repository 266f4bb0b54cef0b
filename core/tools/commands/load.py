"""`trainer.load`: a trained model with its encoders, and no need of its training data."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from trainer.config.overrides import Overrides
from trainer.core.engine.host.trust import trusting
from trainer.core.engine.inference.predictor import Predictor
from trainer.core.engine.inference.trained import TrainedModel
from trainer.core.engine.protocols.text import Prompt, SamplingParams
from trainer.core.engine.storage.stored import Step, StoredRun

if TYPE_CHECKING:
    from trainer.core.kits.language.completing import Completer


def load(
    run: str | os.PathLike[str],
    weights: str | None = None,
    step: Step = None,
    set: Overrides | None = None,
    *,
    trust: bool = False,
    blend: float | None = None,
) -> "Trained":
    """Open a run, or one of its checkpoints. This executes the run's plug-in files.

    Args:
        weights: "model", a target's name or a safetensors file; by default `eval.weights`.
        step: A number, "latest" or "best"; by default the best, if the recipe names a metric.
        set: Keys of [data], as for `trainer predict --set`.
        trust: Agree to run its code, if you have not run the same before.
        blend: As `--blend`: the share of the way from the run's start to its trained weights.
    """
    with trusting(trust):
        return Trained(StoredRun.open(run, set, blend), weights, step)


class Trained:
    """A model ready for use.

    Attributes:
        model: The NNX module, in evaluation mode.
        recipe: The resolved recipe, as nested dicts.
        step: The step of the checkpoint that it came from.
    """

    def __init__(self, run: StoredRun, weights: str | None, step: Step) -> None:
        self._trained, self._weights = TrainedModel.load(run, weights, step)
        self.step: int = self._trained.step
        self.model: Any = self._trained.network.bind(self._weights, jax.random.key(0))
        self.recipe: dict[str, Any] = run.recipe_at(self.step).as_dict()

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._trained, self._weights)

    def predict(self, data: Any) -> dict[str, np.ndarray]:
        """The columns that `trainer predict` writes: `prediction`, and `probability_<class>`.

        A model of a table takes a path, a data frame, an Arrow table, a dict of columns, a list
        of dicts or one dict. Other models take an array `x`, a dict of arrays, or a path to them.
        """
        inputs = (arrays for _, arrays in self._predictor.read(data).parts)
        parts = list(map(self._predictor.columns, inputs)) or [self._predictor.columns(None)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    @cached_property
    def _completer(self) -> "Completer":
        from trainer.core.kits.language.completing import Completer

        return Completer(self._trained, self._weights)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        tokens: int = 200,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        chat: bool | None = None,
    ) -> list[str]:
        """What a language model writes after each prompt, which is text or a list of messages.

        Args:
            chat: Whether text is asked through the chat template; by default, as in training.
        """
        codec = self._completer.codec
        is_one = isinstance(prompts, str) or any(isinstance(each, dict) for each in prompts)
        given: Any = [prompts] if is_one else prompts
        chat = codec.is_chat if chat is None else chat
        how = SamplingParams(tokens, temperature, top_k, top_p, seed)
        return self._completer.answers([codec.ask(prompt, chat) for prompt in given], how, chat)

    def __repr__(self) -> str:
        return f"<model from {self._trained.run.folder.path}, step {self.step}>"
