"""params.layer_decay: a lower rate for each layer further from the output."""

import re
from collections.abc import Sequence

from trainer.config import schema
from trainer.config.errors import RecipeError
from trainer.core.engine.parameters.names import Parameter, select

_KEY = "params.layer_decay"


def layer_scales(
    settings: schema.LayerDecay, parameters: Sequence[Parameter], kinds: Sequence[str]
) -> dict[str, float]:
    """`rate^(n - i)` for layer i of n, counted from 0. A match with no number is layer -1."""
    if any("schedule_free" in kind for kind in kinds):
        raise RecipeError(
            f"{_KEY}: a schedule-free optimizer's updates cannot be scaled afterwards. Give the "
            "layers groups with rates of their own."
        )
    matched = select(parameters, [settings.layers], f"{_KEY}.layers")
    numbers = {}
    for parameter in (p for p in parameters if p.name in matched):
        found = next(filter(None, (re.search(settings.layers, n) for n in parameter.names)))
        numbers[parameter.name] = int(next(filter(str.isdecimal, found.groups("")), -1))
    if max(numbers.values()) < 0:
        raise RecipeError(
            f"{_KEY}.layers: it must capture a layer's number, as 'blocks/(\\d+)/' does."
        )
    count = max(numbers.values()) + 1
    return {name: settings.rate ** (count - number) for name, number in numbers.items()}
