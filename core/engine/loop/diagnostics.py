"""Whether a run that has come to its end has learnt anything."""

from collections.abc import Iterator, Mapping
from statistics import fmean, median

from trainer.core.engine.loop.progress import Progress
from trainer.core.engine.loop.spikes import Spike
from trainer.core.engine.protocols.task import Metrics

NO_BETTER = "no better than"
BEHIND = "far behind the raw weights"
_FEWEST_STEPS = 32  # A shorter run is a trial of the recipe, unless its loss has blown up.


def about_training(progress: Progress, name: str) -> Iterator[str]:
    losses = progress.losses.get(name, {})
    if not losses.get("first"):
        return
    began = fmean(losses["first"])
    last = losses["recent"][-max(progress.step // 4, 1) :]
    has_blown_up = progress.spiked is not None and fmean(last) > began + 10 * abs(began)
    ended = fmean(last) if has_blown_up else median(last)
    if has_blown_up or (ended >= began - 0.01 * abs(began) and progress.step >= _FEWEST_STEPS):
        yield f"It ended {NO_BETTER} it began: its loss went from {began:.4g} to {ended:.4g}."
    elif progress.worst and median(last[-8:]) > (spike := Spike(**progress.worst)).limit:
        yield f"It never got over the spike at step {spike.step}, where {spike.words}."


def about_scores(progress: Progress, metrics: Metrics, modes: Mapping[str, str]) -> Iterator[str]:
    """A share that is to be maximized, such as an accuracy, can beat the guess a little by luck."""
    guess = {name: value for name, value in metrics.get("baseline", {}).items() if name in modes}

    def is_better(name: str) -> bool:
        if modes[name] == "max":
            return metrics[name] > guess[name] + 0.03
        return metrics[name] < 0.999 * guess[name]

    if guess and progress.step >= _FEWEST_STEPS and not any(map(is_better, guess)):
        scores = " and ".join(f"{n} {metrics[n]:.4g} against {guess[n]:.4g}" for n in guess)
        yield f"On the held-out data it is {NO_BETTER} a constant guess: {scores}."


def about_average(target: str, averaged: Metrics, raw: Metrics, began: float) -> Iterator[str]:
    if "loss" not in raw:
        return
    gap = averaged["loss"] - raw["loss"]
    if gap > 0.2 * max(abs(began - raw["loss"]), abs(raw["loss"])):
        yield (
            f"The average {target!r} is {BEHIND}: its held-out loss is "
            f"{averaged['loss']:.4g} against {raw['loss']:.4g}. Lower targets.{target}.decay, set "
            "its warmup = true, or use --weights model."
        )
