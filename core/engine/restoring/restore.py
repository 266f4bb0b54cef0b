"""The one way in which stored arrays become those of a new state: by their names and shapes."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol, TypeVar

from trainer.config.errors import listing
from trainer.core.engine.host import notices


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


Stored = TypeVar("Stored", bound=Shaped)


class Report(NamedTuple):
    """Wanted arrays that are `kept`, `grown` or `made` afresh, and the stored ones `dropped`."""

    kept: list[str]
    grown: list[str]
    made: list[str]
    dropped: list[str]


def restore(
    source: Mapping[str, Stored],
    wanted: Mapping[str, Shaped],
    names: Mapping[str, str] | None = None,
) -> tuple[dict[str, Stored], Report]:
    """What the source has for the wanted arrays. A smaller one has grown since.

    Nothing is read. Pretrained weights, warm starts, teachers and forks all come through here, and
    differ in what they let the report say.

    Args:
        names: The source's name for each wanted array that may take one. By default, its own.
    """
    names = {name: name for name in wanted} if names is None else names
    taken = {}
    report = Report([], [], [], [])
    for name, form in wanted.items():
        stored = source.get(names.get(name, ""))
        if stored is None or not _fits(stored.shape, form.shape):
            report.made.append(name)
            continue
        taken[name] = stored
        (report.kept if stored.shape == form.shape else report.grown).append(name)
    used = {names[name] for name in taken}
    report.dropped.extend(name for name in source if name not in used)
    return taken, report


def _fits(stored: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    return len(stored) == len(wanted) and all(a <= b for a, b in zip(stored, wanted, strict=True))


def say_groups(title: str, groups: Mapping[str, list[str]]) -> None:
    lines = [
        f"  {len(names)} {what}"
        + (f": {listing(names, 3 if len(names) > 8 else 8)}" if names else "")
        for what, names in groups.items()
    ]
    notices.say("\n".join([title, *lines]))
