"""Keeping the meaning of weights that come from another run, or that sources share."""

from collections.abc import Mapping

from trainer.config.errors import RecipeError, listing
from trainer.core.data.tokenizer import identity
from trainer.core.host import notices
from trainer.core.protocols.data import Inherited
from trainer.core.protocols.spec import Json

AFRESH = "To fit the encoder afresh, set warm_start.encoder = false."


def keep_places(before: list[str], now: list[str], what: str, inherited: Inherited) -> list[str]:
    """Classes or tokens, numbered so that those which the weights know keep their numbers.

    New ones first take the numbers of those that no longer occur, and then follow the rest.
    Where the encoder grows, they all follow.
    """
    known = set(before)
    occurring = set(now)
    new = [name for name in now if name not in known]
    if inherited.grows:
        return [*before, *new]
    if new:
        notices.warn(
            f"warm_start: the weights know nothing of the {what} {listing(map(repr, new))}, which "
            f"have yet to be learned. The other {what} keep their meaning."
        )
    waiting = iter(new)
    return [name if name in occurring else next(waiting, name) for name in before] + list(waiting)


def check_same_tokenizer(encoder: Mapping[str, Json], inherited: Inherited) -> None:
    """Token files that named none are taken at the user's word."""
    is_known = not inherited.encoder.get("has_no_text")
    if is_known and identity(encoder) != identity(inherited.encoder):
        misfit(inherited, "it had another data.tokenizer")


def misfit(inherited: Inherited, why: str) -> None:
    """Refuse weights that cannot mean what they did, unless the recipe chooses among them."""
    if inherited.by == "mixture":
        raise RecipeError(f"data.sources: each must be encoded as the one before it is, but {why}.")
    if inherited.by == "fork":
        raise RecipeError(
            f"data: the run's state cannot be carried, as {why}, and its weights would mean "
            "something else here. Start a new run, and choose among them with [warm_start]."
        )
    message = f"warm_start: the other run's weights would mean something else here, as {why}."
    if inherited.whole:
        raise RecipeError(
            f"{message} Leave out those that depend on that with warm_start.exclude, or take them "
            "all the same with warm_start.encoder = false."
        )
    notices.warn(f"{message} Be sure that those which depend on that are left out.")
