"""`count-params`: how many parameters a model trains, from shapes alone."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flax import nnx

from trainer.config import schema
from trainer.config.errors import Problems, in_recipe
from trainer.config.overrides import Overrides, parse_overrides
from trainer.config.recipe import find_recipe, read_recipe
from trainer.core import notices
from trainer.core.assembly import components
from trainer.core.assembly.experiment import open_data
from trainer.core.assembly.stored import StoredRun
from trainer.core.names import Parameter, narrow, no_match
from trainer.core.network import describe
from trainer.core.spec import DataSpec


@dataclass(frozen=True)
class Count:
    """A model's trainable parameters.

    Attributes:
        total: The number of values in `parameters`.
        parameters: Each one's `name`, `shape`, `dtype`, `count`, `bytes` and `tied` names.
        excluded: For each pattern, the `count` and the `names` that it was first to exclude.
        frozen: The same for all frozen parameters together.
    """

    total: int
    bytes: int
    parameters: list[dict[str, Any]]
    excluded: dict[str, dict[str, Any]]
    frozen: dict[str, Any]

    def __int__(self) -> int:
        return self.total


def count_params(
    source: str | os.PathLike[str] | nnx.Module,
    scope: str | None = None,
    exclude: str | Iterable[str] = (),
    set: Overrides | None = None,
) -> Count:
    """Count the trainable parameters of a recipe, a run or a live module, allocating none.

    Args:
        scope: Count only under this path, such as "blocks/0".
        exclude: Regexes for names to leave out, beside the recipe's `params.exclude`.
        set: Overrides for the recipe.
    """
    exclude = [exclude] if isinstance(exclude, str) else list(exclude)
    if isinstance(source, nnx.Module):
        parameters = sorted(describe(source).values(), key=lambda parameter: parameter.name)
        return _count(parameters, schema.Params(), scope, exclude)
    run = StoredRun.open(source) if _is_run(Path(source)) else None
    path = run.folder.recipe if run else find_recipe(source)
    recipe = read_recipe(path, parse_overrides(set))
    with in_recipe(path):
        model = components.read_model(recipe)
        spec = run.fitted.spec if run else _spec(recipe) if components.needs_data(model) else None
        return _count(
            components.build_network(model, spec).parameters, recipe.params, scope, exclude
        )


def _is_run(path: Path) -> bool:
    return (path / "recipe.toml").is_file() or path.absolute().parent.name == "checkpoints"


def _spec(recipe: schema.Recipe) -> DataSpec | None:
    problems = Problems()
    model, kind, task = components.read_all(recipe, problems)
    problems.raise_any()
    if kind is None and not (task and task.dataset(recipe.run.batch_size)):
        return None
    return open_data(recipe, model, kind, task, None)[0].fitted.spec


def _count(
    parameters: Sequence[Parameter], settings: schema.Params, scope: str | None, exclude: list[str]
) -> Count:
    learnable = [p for p in parameters if p.learnable]
    for pattern in settings.freeze:
        if not any(p.matches(pattern) for p in learnable):
            notices.warn(f"params.freeze: {no_match(pattern, learnable)}")
    frozen = [p for p in learnable if any(map(p.matches, settings.freeze))]
    kept, excluded = narrow(learnable, scope, [*settings.exclude, *exclude])
    kept = [p for p in kept if p not in frozen]
    return Count(
        total=sum(p.size for p in kept),
        bytes=sum(p.bytes for p in kept),
        parameters=[
            {
                "name": p.name,
                "shape": list(p.shape),
                "dtype": p.dtype.name,
                "count": p.size,
                "bytes": p.bytes,
                "tied": list(p.names[1:]),
            }
            for p in kept
        ],
        excluded={
            k: _summary([p for p in found if p not in frozen]) for k, found in excluded.items()
        },
        frozen=_summary([p for p in frozen if p.within(scope or "")]),
    )


def _summary(parameters: list[Parameter]) -> dict[str, Any]:
    return {"count": sum(p.size for p in parameters), "names": [p.name for p in parameters]}
