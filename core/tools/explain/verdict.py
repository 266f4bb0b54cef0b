"""From what a replay has shown to a cause, and to the advice that fits it."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainer.core.engine.loop import layers
from trainer.core.tools.explain.examples import Example
from trainer.core.tools.explain.replay import Look

_LARGE_UPDATE = 0.05  # As a share of the weights.


class Verdict(NamedTuple):
    """`cause` is "data", "gradient", "code", "rate", "layer", "earlier", "randomness" or "none"."""

    cause: str
    finding: str
    advice: str


def has_bad_gradient(look: Look) -> bool:
    return any(record["grad_norm"] is None for record in look.parameters)


def is_high(loss: float, ordinary: Look) -> bool:
    return not loss < ordinary.loss + max(abs(ordinary.loss) / 4, 0.05)


def is_batchs_fault(look: Look, ordinary: Look) -> bool:
    """Whether the same weights do far better on an ordinary batch."""
    if not (is_high(look.loss, ordinary) and math.isfinite(look.control)):
        return False
    if not math.isfinite(look.loss):
        return look.control < ordinary.loss + 10 * max(abs(ordinary.loss), 1)
    return look.control - ordinary.loss < (look.loss - ordinary.loss) / 4


def earlier_culprit(ordinary: Look, looks: list[Look]) -> int | None:
    """The step that had already damaged the weights, if one stands out."""
    if not is_high(looks[-1].control, ordinary) or is_batchs_fault(looks[-1], ordinary):
        return None
    for look, following in itertools.pairwise(looks):
        is_first_nan = has_bad_gradient(look) and not is_high(look.loss, ordinary)
        if is_first_nan or (
            is_batchs_fault(look, ordinary) and is_high(following.control, ordinary)
        ):
            return look.step
    return None


def judge(
    ordinary: Look, looks: list[Look], examples: list[Example], operation: Mapping[str, Any] | None
) -> Verdict:
    look = looks[-1]
    is_sound = math.isfinite(look.loss) and not has_bad_gradient(look)
    if not is_sound and examples and examples[0].is_spoilt:
        return _bad_data([each for each in examples if each.is_spoilt], len(examples), ordinary)
    if step := earlier_culprit(ordinary, looks):
        finding = f"The weights had already been damaged, by step {step}."
        return Verdict("earlier", finding, f"Explain that step, with --step {step}.")
    if is_batchs_fault(look, ordinary) and (is_sound or (examples and examples[0].flaw)):
        return _bad_data(_guilty(examples, ordinary), len(examples), ordinary)
    has_blown_up = math.isfinite(ordinary.loss) and is_high(look.control, ordinary)
    if has_blown_up and (math.isfinite(look.control) or _pace(looks) > _LARGE_UPDATE):
        return _high_rate(ordinary, looks)
    if not is_sound:
        return _bad_operation(look, operation)
    records = [record for each in looks for record in each.parameters]
    if found := [each for each in layers.findings(records) if "barely" not in each]:
        advice = (
            "Look at that layer's initial weights and its activation. A ReLU whose inputs are all "
            "below 0 passes nothing on, and too high a learning rate can bring that about."
        )
        return Verdict("layer", " ".join(found), advice)
    if len(examples) > 3 and examples[0].loss > 3 * abs(examples[2].loss) + 1:
        return _bad_data(examples[:1], len(examples), ordinary)
    if _pace(looks) > 4 * _LARGE_UPDATE and look.step > 10:
        return _high_rate(ordinary, looks)
    pace = f"Each update changes the weights by about {_pace(looks):.2g} of their size."
    if _pace(looks) < 1e-6:
        return Verdict("rate", f"The weights barely move. {pace}", "Raise optimizer.learning_rate.")
    return Verdict("none", f"Nothing stands out in this step. {pace}", "")


def about_held_out(examples: list[Example]) -> Verdict | None:
    """One held-out example can make a sound model's score look like chance."""
    if (
        len(examples) < 10
        or examples[0].loss < 3 * sum(abs(each.loss) for each in examples[1:]) + 10
    ):
        return None
    finding = (
        f"Bad held-out data: {examples[0].origin.describe()['source']} has a loss of "
        f"{examples[0].loss:.4g}, more than all the others together. Training itself looks sound."
    )
    return Verdict("data", finding, "Mend or remove that example.")


def _guilty(examples: list[Example], ordinary: Look) -> list[Example]:
    """Those whose loss is nearer to the worst one than to an ordinary one."""
    worst = examples[0].loss if examples else 0
    limit = (worst + ordinary.loss) / 2 if math.isfinite(worst) else math.inf
    return [each for each in examples if not each.loss < limit]


def _bad_data(guilty: list[Example], count: int, ordinary: Look) -> Verdict:
    around = 'To train past such steps, set run.on_spike = "rewind".'
    if not guilty:
        return Verdict(
            "data", "This step's batch is at fault: the weights do well on others.", around
        )
    first = guilty[0]
    source = first.origin.describe()["source"]
    what = f"has a loss of {first.loss:.4g}, where an ordinary batch has {ordinary.loss:.4g}"
    if first.flaw:
        where, value = first.flaw
        what = f"holds {'NaN' if math.isnan(value) else f'{value:.4g}'} in {where}"
    finding = f"Bad data: {source} {what}."
    if guilty[1:]:
        finding += f" Of this step's {count} examples, {len(guilty)} are like that."
    advice = "Check that example and its label, and mend or remove it."
    if len(guilty) > max(count / 4, 2):
        advice = "Mend or remove that stretch of the data, which may go on in the next steps."
    return Verdict("data", finding, f"{advice} {around}")


def _high_rate(ordinary: Look, looks: list[Look]) -> Verdict:
    finding = (
        f"Too high a learning rate: an update changed the weights by {_pace(looks):.2g} times "
        f"their size, and the loss of an ordinary batch went from {ordinary.loss:.4g} to "
        f"{looks[-1].control:.4g}. No example stands out as the cause."
    )
    advice = (
        "Lower optimizer.learning_rate or, if a schedule has raised it here, that schedule. A "
        "warm-up and optimizer.clip_norm help too."
    )
    return Verdict("rate", finding, advice)


def _bad_operation(look: Look, operation: Mapping[str, Any] | None) -> Verdict:
    place = ""
    if operation:
        where = "a derivative" if math.isfinite(look.loss) else f"the operation {operation['name']}"
        place = f" It first appears in {where}"
        place += (
            f", at {operation['file']}, line {operation['line']}: {operation['code']}"
            if operation["file"]
            else "."
        )
    if not math.isfinite(look.loss):
        advice = "Keep that operation's input in range. The learning rate is not the cause."
        return Verdict("code", f"The loss is not finite, though the data is.{place}", advice)
    names = [record["name"] for record in look.parameters if record["grad_norm"] is None]
    what = f"the gradient of {names[-1]}" if names else "the optimizer's update"
    advice = (
        "A function such as sqrt, log or a norm has no finite slope at 0, even where jnp.where "
        "hides its value. Add a small number inside it. The learning rate is not the cause."
    )
    return Verdict(
        "gradient", f"A bad gradient: the loss is finite, but {what} is not.{place}", advice
    )


def _pace(looks: list[Look]) -> float:
    """The largest update so far, as a share of the weights before it."""

    def norm(look: Look, key: str) -> float:
        return math.hypot(*(record[key] or 0 for record in look.parameters))

    return max(norm(look, "update_norm") / (norm(look, "start_norm") or 1) for look in looks)
