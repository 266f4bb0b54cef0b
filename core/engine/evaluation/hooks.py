"""[[eval.hooks]]: users' functions that look at the model on the host at each evaluation."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from trainer.config.errors import RunError
from trainer.core.engine.devices import cluster
from trainer.core.engine.learner import keys
from trainer.core.engine.learner.forward import ModelAndTask
from trainer.core.engine.learner.metrics import plain
from trainer.core.engine.learner.state import EvalState
from trainer.core.engine.learner.task import Targets, call
from trainer.core.engine.protocols.data import Dataset
from trainer.core.engine.protocols.hook import Examples, HookData, Image

OFFERED = ("targets", "step", "key", "data", "carry")
_NAME = re.compile(r"\w[\w .@+=-]{0,99}(/\w[\w .@+=-]{0,99})*")
_RESERVED = ("step", "weights", "examples", "baseline", "width", "error")


def run_hooks(
    hooks: Sequence[Callable[..., object]],
    model_and_task: ModelAndTask,
    state: EvalState,
    data: Dataset,
    taken: Mapping[str, object],
) -> tuple[dict[str, float], dict[str, Image | str]]:
    """The hooks' numbers, and their images and text. `taken` has the task's own metrics."""
    found: dict[str, Any] = {}
    for index in range(len(hooks)):
        # The same at every step, so that samples differ only by what the model has learned.
        key = keys.key_for(state.key, keys.HOOK, index)
        for name, value in run_hook(hooks, index, model_and_task, state, data, key).items():
            if name in found or name in taken or name in _RESERVED:
                raise RunError(f"eval.hooks.{index}: the name {name!r} is taken. Choose another.")
            found[name] = value
    media = {name: value for name, value in found.items() if isinstance(value, Image | str)}
    numbers = {name: value for name, value in found.items() if name not in media}
    return cluster.by_leader(lambda: numbers), media  # All must agree on the best checkpoint.


def run_hook(
    hooks: Sequence[Callable[..., object]],
    index: int,
    model_and_task: ModelAndTask,
    state: EvalState,
    data: Dataset,
    key: jax.Array,
) -> dict[str, float | Image | str]:
    heldout, train = (
        Examples(s) if s and model_and_task.has_data else None for s in (data.heldout, data.train)
    )
    where = f"eval.hooks.{index}"
    result = call(
        hooks[index],
        model_and_task.network.bind(state.chosen, keys.named(key, "model")),
        targets=Targets(model_and_task.targets(state, key, batched=False)),
        data=HookData(heldout, train, data.text_codec),
        step=int(state.step),
        key=key,
        carry=jax.tree.map(lambda array: array, state.carry),  # In containers of its own.
    )
    if not isinstance(result, Mapping):
        raise RunError(f"{where}: it must return a dict, not {type(result).__name__}.")
    for name in result:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise RunError(f"{where}: the name {name!r} is not plain enough to name a file.")
    found = {name: plain(value) for name, value in result.items()}
    for name, value in found.items():
        if not isinstance(value, int | float | Image | str):
            raise RunError(
                f"{where}: {name!r} is a {type(result[name]).__name__}. It must be one number, a "
                "string or a trainer.Image."
            )
    return found
