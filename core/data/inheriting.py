"""Keeping the meaning of weights that a warm start takes from another run."""

from trainer.config.errors import RecipeError, listing
from trainer.core.host import notices
from trainer.core.protocols.data import Inherited

AFRESH = "To fit the encoder afresh, set warm_start.encoder = false."


def keep_places(before: list[str], now: list[str], what: str) -> list[str]:
    """Classes or tokens, numbered so that those which the weights know keep their numbers.

    New ones first take the numbers of those that no longer occur, and then follow the rest.
    """
    known = set(before)
    occurring = set(now)
    new = [name for name in now if name not in known]
    if new:
        notices.warn(
            f"warm_start: the weights know nothing of the {what} {listing(map(repr, new))}, which "
            f"have yet to be learned. The other {what} keep their meaning."
        )
    waiting = iter(new)
    return [name if name in occurring else next(waiting, name) for name in before] + list(waiting)


def misfit(inherited: Inherited, why: str) -> None:
    """Refuse weights that cannot mean what they did, unless the recipe chooses among them."""
    message = f"warm_start: the other run's weights would mean something else here, as {why}."
    if inherited.whole:
        raise RecipeError(
            f"{message} Leave out those that depend on that with warm_start.exclude, or take them "
            "all the same with warm_start.encoder = false."
        )
    notices.warn(f"{message} Be sure that those which depend on that are left out.")
