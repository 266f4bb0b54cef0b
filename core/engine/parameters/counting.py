"""Counting the parameters that a model trains."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trainer.config import schema
from trainer.core.engine.host import notices
from trainer.core.engine.parameters.lora import left_alone
from trainer.core.engine.parameters.names import Parameter, narrow, no_match


@dataclass(frozen=True)
class Count:
    """A model's trainable parameters.

    Attributes:
        total: The number of values in `parameters`.
        parameters: Each one's `name`, `shape`, `dtype`, `count`, `bytes` and `tied` names.
        excluded: For each pattern, the `count` and the `names` that it was first to exclude.
        frozen: The same for all frozen parameters together.
        with_frozen: The trainable and the frozen ones, less those excluded.
    """

    total: int
    bytes: int
    parameters: list[dict[str, Any]]
    excluded: dict[str, dict[str, Any]]
    frozen: dict[str, Any]
    with_frozen: int

    def __int__(self) -> int:
        return self.total


def count(
    parameters: Sequence[Parameter],
    settings: schema.Params,
    scope: str | None,
    exclude: list[str],
    lora: schema.Lora | None = None,
) -> Count:
    learnable = [p for p in parameters if p.learnable]
    for pattern in settings.freeze:
        if not any(p.matches(pattern) for p in learnable):
            notices.warn(f"params.freeze: {no_match(pattern, learnable)}")
    base = left_alone(learnable, lora)
    frozen = [p for p in learnable if p.name in base or any(map(p.matches, settings.freeze))]
    kept, excluded = narrow(learnable, scope, [*settings.exclude, *exclude])
    with_frozen = sum(p.size for p in kept)
    kept = [p for p in kept if p not in frozen]
    return Count(
        total=sum(p.size for p in kept),
        bytes=sum(p.bytes for p in kept),
        parameters=[
            p.as_dict() | {"count": p.size, "bytes": p.bytes, "tied": list(p.names[1:])}
            for p in kept
        ],
        excluded={
            k: _summary([p for p in found if p not in frozen]) for k, found in excluded.items()
        },
        frozen=_summary([p for p in frozen if p.within(scope or "")]),
        with_frozen=with_frozen,
    )


def _summary(parameters: list[Parameter]) -> dict[str, Any]:
    return {"count": sum(p.size for p in parameters), "names": [p.name for p in parameters]}
