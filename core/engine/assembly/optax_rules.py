"""What particular optimizers of Optax need, beyond their signatures, to train as documented."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import optax
from optax import contrib
from pydantic import Field

from trainer.config import schema
from trainer.config.errors import RecipeError
from trainer.config.schema import BelowOne, NonNegative, Regex
from trainer.core.engine.parameters.names import Parameter
from trainer.core.engine.sparse.rows import ROW_RULES

DEFAULT_RATE = 1e-3
_WRAPS = "it wraps another optimizer. Build both in a function of your own, and name that"
REFUSED = {
    "lbfgs": "its line search evaluates the loss many times in a step",
    "sophia": "it needs the loss function itself, for products with the Hessian",
    "sam": "it takes gradients at a second, perturbed point",
    "dpsgd": "it needs a gradient for each example, and the step gives it their mean",
    "mechanize": _WRAPS,
    "schedule_free": f"{_WRAPS}, or use schedule_free_adamw or schedule_free_sgd",
    "lookahead": "it keeps two sets of parameters. An EMA target does much the same",
}
# These find their own step size, or scale it down a thousandfold. Their rate is a factor, near 1.
RATE_IS_A_FACTOR = [
    *(optax.adadelta, optax.lars, contrib.cocob, contrib.dadapt_adamw, contrib.dog, contrib.dowg),
    *(contrib.momo, contrib.prodigy, optax.polyak_sgd),
]
# A warm-up hides from this one how far its steps really go, so its estimate runs away. It starts
# from a tiny step of its own accord, and is given the peak rate from the beginning.
WARMS_ITSELF_UP = [contrib.dadapt_adamw]

# On mini-batches these often go wrong at Optax's own defaults, with a loss that stays finite.
FRAGILE = {
    optax.rprop: "is meant for full batches; on small ones its steps can grow without bound",
    contrib.dowg: "can run away on small batches; if it does, try learning_rate = 0.3 or less",
    contrib.acprop: "can take huge first steps; if it does, add a warm-up or raise eps",
}

_MUON_WEIGHTS = "muon_weight_dimension_numbers"
_MASKS = ("mask", "weight_decay_mask", "trust_ratio_mask")
# Optax does not check these, and a wrong one trains badly without a word.
_TYPES: dict[str, Any] = dict.fromkeys(("b1", "b2", "b3", "momentum", "rho"), BelowOne)
_TYPES |= dict.fromkeys(("eps", "eps_root", "weight_decay"), NonNegative)
_TYPES |= dict.fromkeys(_MASKS, Regex | list[Regex] | bool | dict[str, bool])


def known_optimizers() -> dict[str, Any]:
    """The optimizers that have a short name: ours, and whatever in Optax takes a learning rate."""
    known: dict[str, Any] = {"polyak_sgd": optax.polyak_sgd, **ROW_RULES}
    for module in (contrib, optax):
        for name, found in vars(module).items():
            code = getattr(getattr(found, "func", found), "__code__", None)
            takes_rate = code and "learning_rate" in code.co_varnames[: code.co_argcount]
            if takes_rate and not name.startswith(("_", "scale_by")) and name not in REFUSED:
                known[name] = found
    return known


def is_from_optax(factory: Any) -> bool:
    return getattr(getattr(factory, "func", factory), "__module__", "").startswith("optax")


def argument_types(factory: Any) -> dict[str, Any]:
    if factory in (contrib.schedule_free_adamw, contrib.schedule_free_sgd):
        return _TYPES | {"b1": Annotated[float, Field(gt=0, lt=1)]}  # They divide by it.
    return _TYPES if is_from_optax(factory) else {}


def schedule_arguments(factory: Any, schedule: schema.Schedule, key: str) -> dict[str, Any]:
    """Defaults for the arguments that the schedule bears on."""
    if factory is optax.rprop and schedule != schema.Schedule():
        raise RecipeError(
            f"{key}.schedule: rprop sets its own step sizes, so it takes no schedule."
        )
    return (
        {"safeguard_warmup": True} if factory is contrib.prodigy and schedule.warmup_steps else {}
    )


def step_arguments(
    factory: Any,
    given: Mapping[str, Any],
    members: Sequence[Parameter],
    factor: Any,
) -> dict[str, Any]:
    """Arguments that depend on the group's `members`, or on the schedule's present `factor`."""
    arguments: dict[str, Any] = {}
    for name, patterns in masks(factory, given).items():
        arguments[name] = _by_name({p.name: any(map(p.matches, patterns)) for p in members})
    if factory is contrib.muon:
        if given.get("adam_learning_rate") is not None:
            arguments["adam_learning_rate"] = given["adam_learning_rate"] * factor
        if given.get(_MUON_WEIGHTS) == "matrices":  # Embeddings too, as is Optax's own default.
            arguments[_MUON_WEIGHTS] = None
        else:
            numbers = contrib.MuonDimensionNumbers()
            is_matrix = {p.name: len(p.shape) == 2 and not _is_embedding(p) for p in members}
            chosen = {name: numbers if matrix else None for name, matrix in is_matrix.items()}
            arguments[_MUON_WEIGHTS] = _by_name(chosen)
    return arguments


def masks(factory: Any, given: Mapping[str, Any]) -> dict[str, list[str]]:
    """The masks that are given as regexes."""
    named = {name: given.get(name) for name in _MASKS if is_from_optax(factory)}
    return {
        n: [v] if isinstance(v, str) else v for n, v in named.items() if isinstance(v, str | list)
    }


def mended(factory: Any, rule: Any) -> Any:
    """Optax's rprop works out each step, but then takes the one before. This takes the new one."""
    if factory is not optax.rprop:
        return rule

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        _, state = rule.update(grads, state, params, **extra)
        return optax.tree.scale(-1, state[0].prev_updates), state

    return optax.GradientTransformationExtraArgs(rule.init, update)


def _by_name(values: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    return lambda params: {name: values[name] for name in params}


def _is_embedding(parameter: Parameter) -> bool:
    return parameter.role == "table" or any(
        re.search("(^|/)embedding$", n) for n in parameter.names
    )
