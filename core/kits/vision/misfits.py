"""The ways in which images are not encoded as they were for some weights."""

from trainer.core.engine.data.inheriting import Misfit, array_misfits, class_misfits
from trainer.core.engine.protocols.data import Dataset, Inherited


def misfits(data: Dataset, inherited: Inherited) -> list[Misfit] | None:
    """None unless both have named classes, as folders of images do."""
    before = inherited.encoder
    now = data.schema.encoder
    if not ("classes" in before and "classes" in now):
        return None
    found = class_misfits(before, now)
    if "levels" in before and now.get("levels", before["levels"]) != before["levels"]:
        low, high = before["levels"][:2]
        found.append(Misfit(f"its images ran from {low:g} to {high:g}, and these do not", "x"))
    if before.get("fit") != now.get("fit"):
        keys = "data.crop, data.stretch, data.resample or data.processor"
        found.append(Misfit(f"it had another {keys}", "x"))
    for misfit in array_misfits(inherited.spec, data.schema.spec):
        hint = " (see data.size and data.channels)" if misfit.is_shape else ""
        found.append(misfit._replace(why=misfit.why + hint))
    return found
