"""Which stored arrays a new state can take, by their names and shapes."""

from collections.abc import Mapping
from typing import NamedTuple

from trainer.config.errors import listing
from trainer.core.engine.host import notices

Shapes = Mapping[str, tuple[int, ...]]


class Sorted(NamedTuple):
    """Wanted arrays that are `kept`, `grown` or `made` afresh, and the stored ones `dropped`."""

    kept: list[str]
    grown: list[str]
    made: list[str]
    dropped: list[str]


def sort_arrays(stored: Shapes, wanted: Shapes, sources: Mapping[str, str]) -> Sorted:
    """`sources` has, for each wanted array that may take one, the name of the stored one."""
    found = Sorted([], [], [], [])
    for name, shape in wanted.items():
        before = stored.get(sources.get(name, ""))
        if before == shape:
            found.kept.append(name)
        elif (
            before is not None and len(before) == len(shape) and all(map(int.__le__, before, shape))
        ):
            found.grown.append(name)
        else:
            found.made.append(name)
    used = {sources[name] for name in (*found.kept, *found.grown)}
    return found._replace(dropped=[name for name in stored if name not in used])


def say_groups(title: str, groups: Mapping[str, list[str]]) -> None:
    lines = [
        f"  {len(names)} {what}"
        + (f": {listing(names, 3 if len(names) > 8 else 8)}" if names else "")
        for what, names in groups.items()
    ]
    notices.say("\n".join([title, *lines]))
