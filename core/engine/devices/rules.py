"""[[devices.rules]], and a model's own: which axis of which parameter is split over the mesh."""

from collections.abc import Mapping, Sequence

from trainer.config.errors import Problems, suggestion
from trainer.config.schema import ShardingRule
from trainer.core.engine.devices.sharding import Splits
from trainer.core.engine.host import notices
from trainer.core.engine.parameters.names import Parameter, no_match
from trainer.core.engine.protocols.hardware import DATA


def find_splits(
    rules: Sequence[ShardingRule],
    models_rules: Mapping[str, Sequence[str]],
    parameters: Sequence[Parameter],
    sizes: Mapping[str, int],
) -> Splits:
    """The first rule that matches wins. The model's own come last, and yield where they misfit."""
    problems = Problems()
    chosen: dict[Parameter, Sequence[str]] = {}
    for index, rule in enumerate(rules):
        key = f"devices.rules.{index}"
        matched = [p for p in parameters if p.matches(rule.match)]
        if not matched:
            problems.add(f"{key}.match", no_match(rule.match, parameters))
        for axis in (axis for axis in rule.axes if axis and axis not in sizes):
            if len(sizes) > 1:
                problems.add(f"{key}.axes", f"the mesh has no {axis!r}. {suggestion(axis, sizes)}")
            else:  # Such a run has been moved to fewer devices.
                notices.warn(f"devices.mesh has no axis {axis!r}, so nothing is split along it.")
        fresh = [p for p in matched if p not in chosen]
        if faults := [fault for p in fresh if (fault := _misfit(p, rule.axes, sizes))]:
            problems.add(f"{key}.axes", faults[0])
        chosen |= dict.fromkeys(fresh, rule.axes)
    problems.raise_any()
    for pattern, axes in models_rules.items() if len(sizes) > 1 else ():
        fitting = [p for p in parameters if p.matches(pattern) and not _misfit(p, axes, sizes)]
        chosen = dict.fromkeys(fitting, axes) | chosen
    for axis, size in sizes.items():
        if axis != DATA and size > 1 and not any(axis in axes for axes in chosen.values()):
            notices.warn(
                f"No parameter is split along devices.mesh.{axis}, so its {size} devices repeat "
                "each other's work. Add [[devices.rules]]."
            )
    return {p.name: axes for p, axes in chosen.items()}


def _misfit(parameter: Parameter, axes: Sequence[str], sizes: Mapping[str, int]) -> str | None:
    form = f"{parameter.name} has shape {parameter.shape}"
    named = [axis for axis in axes if axis]
    if len(axes) != len(parameter.shape):
        return f'{form}, so it needs {len(parameter.shape)} entries, with "" for each unsplit axis.'
    if len(set(named)) < len(named):
        return "it may name each axis of the mesh only once."
    for length, axis in zip(parameter.shape, axes, strict=True):
        if length % sizes.get(axis, 1):
            return f"{form}, and {length} does not divide among the {sizes[axis]} of {axis!r}."
    return None
