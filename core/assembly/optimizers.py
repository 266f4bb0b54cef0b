"""From [optimizer] to an Optimizer: finding each rule, and sharing the parameters among groups."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import optax

from trainer.config import schema
from trainer.config.errors import Problems, RecipeError, listing, suggestion
from trainer.config.schema import BelowOne, NonNegative
from trainer.core.assembly import plugins
from trainer.core.assembly.arguments import Bound, bind, parameters_of
from trainer.core.host import notices
from trainer.core.learner.optimizer import Group, Optimizer, RowGroup
from trainer.core.learner.rows import ROW_RULES, RowRule
from trainer.core.learner.schedules import build_schedule
from trainer.core.parameters.names import Parameter, select

_DEFAULT_RATE = 1e-3
_WRAPS = "it wraps another optimizer. Build both in a function of your own, and name that"
_REFUSED = {
    "lbfgs": "its line search evaluates the loss many times in a step",
    "sophia": "it needs the loss function itself, for products with the Hessian",
    "sam": "it takes gradients at a second, perturbed point",
    "dpsgd": "it needs a gradient for each example, and the step gives it their mean",
    "mechanize": _WRAPS,
    "schedule_free": f"{_WRAPS}, or use schedule_free_adamw or schedule_free_sgd",
    "lookahead": "it keeps two sets of parameters. An EMA target does much the same",
}
_OWN_STEP_SIZES = [optax.rprop]
# Optax does not check these, and a wrong one trains badly without a word.
_RANGES: dict[str, Any] = dict.fromkeys(("b1", "b2", "b3", "momentum", "rho"), BelowOne)
_RANGES |= dict.fromkeys(("eps", "eps_root", "weight_decay"), NonNegative)


@dataclass(frozen=True)
class Rule:
    """The settings of [optimizer] or of one group, after inheritance."""

    key: str
    kind: str
    bound: Bound
    settings: schema.Rule
    names_kind: bool = True

    @cached_property
    def by_rows(self) -> bool:
        return isinstance(self.bound(learning_rate=1.0), RowRule)

    def make(self, rate: Any) -> Any:
        """The rule at this rate. One that takes no rate has its updates scaled by it."""
        made = self.bound(learning_rate=rate)
        if not (self.by_rows or isinstance(made, optax.GradientTransformation)):
            raise RecipeError(f"{self.key}.kind: it must return an optax.GradientTransformation.")
        return (
            made if self.bound.asks_for("learning_rate") else optax.chain(made, optax.scale(rate))
        )


def read_rules(settings: schema.Optimizer) -> tuple[tuple[Rule, ...], dict[str, Any]]:
    """The main rule and then each group's, checked, and the main one's defaults by dotted key."""
    problems, rules, defaults = Problems(), [], {}
    with problems.collect():
        rate = _default_rate(_find(settings.kind, "optimizer.kind"))
        unset = {"learning_rate": rate, "schedule": schema.Schedule()}
        settings = settings.model_copy(
            update={k: v for k, v in unset.items() if getattr(settings, k) is None}
        )
        rules.append(_rule("optimizer", settings.kind, settings.arguments, settings))
        defaults = {"optimizer.learning_rate": rate, "optimizer.schedule": {}}
        defaults |= rules[0].bound.defaults
    for index, group in enumerate(settings.groups):
        kind = group.kind or settings.kind
        if rules or kind != settings.kind:
            with problems.collect():
                rules.append(_group_rule(f"optimizer.groups.{index}", kind, group, settings))
    problems.raise_any()
    return tuple(rules), defaults


def _default_rate(factory: Callable[..., Any]) -> float:
    rate = parameters_of(factory).get("learning_rate") if callable(factory) else None
    return (
        1.0 if rate is None else rate.default if isinstance(rate.default, float) else _DEFAULT_RATE
    )


def build_optimizer(
    settings: schema.Optimizer, parameters: Sequence[Parameter], frozen: set[str]
) -> Optimizer:
    problems, (rules, _) = Problems(), read_rules(settings)
    learnable = [p for p in parameters if p.learnable]
    trained = [p for p in learnable if p.name not in frozen]
    if not trained:
        raise RecipeError(
            "params.freeze: no parameter is left to train."
            if frozen
            else "model: it has no nnx.Param to train."
        )
    groups: dict[str, Group] = {}
    for index, (rule, group) in enumerate(zip(rules[1:], settings.groups, strict=True)):
        with problems.collect():
            matched = select(learnable, [group.match], f"{rule.key}.match")
            members = [p for p in trained if p.name in matched]
            trained = [p for p in trained if p.name not in matched]
            if not members:
                notices.warn(
                    f"{rule.key} ('{group.match}') has no effect: all that it matches is frozen or "
                    "in an earlier group, and the first match wins."
                )
            groups |= _groups(f"group{index}", rule, members, group.arguments)
    with problems.collect():
        groups = _groups("main", rules[0], trained, None) | groups
    problems.raise_any()
    return Optimizer(groups, settings.clip_norm)


def known_optimizers() -> dict[str, Any]:
    """The optimizers that have a short name: ours, and whatever in Optax takes a learning rate."""
    known: dict[str, Any] = {"polyak_sgd": optax.polyak_sgd, **ROW_RULES}
    for module in (optax.contrib, optax):
        for name, found in vars(module).items():
            code = getattr(getattr(found, "func", found), "__code__", None)
            takes_rate = code and "learning_rate" in code.co_varnames[: code.co_argcount]
            if takes_rate and not name.startswith(("_", "scale_by")) and name not in _REFUSED:
                known[name] = found
    return known


def _group_rule(key: str, kind: str, group: schema.Group, main: schema.Optimizer) -> Rule:
    same = kind == main.kind
    inherited = ("learning_rate", "schedule", *(("clip_value", "bounds") if same else ()))
    unset = {name: getattr(main, name) for name in inherited if getattr(group, name) is None}
    arguments = {**(main.arguments if same else {}), **group.arguments}
    return _rule(key, kind, arguments, group.model_copy(update=unset), group.kind is not None)


def _rule(
    key: str,
    kind: str,
    arguments: Mapping[str, Any],
    settings: schema.Rule,
    names_kind: bool = True,
) -> Rule:
    factory = _find(kind, f"{key}.kind")
    from_optax = getattr(factory, "__module__", "").startswith("optax")
    if factory in _OWN_STEP_SIZES and settings.schedule not in (None, schema.Schedule()):
        raise RecipeError(
            f"{key}.schedule: {kind} sets its own step sizes, so it takes no schedule."
        )
    bound = bind(
        factory,
        arguments,
        key,
        supplied=["learning_rate"],
        fields=type(settings).model_fields,
        types=_RANGES if from_optax else None,
    )
    return Rule(key, kind, bound, settings, names_kind)


def _find(kind: str, key: str) -> Callable[..., Any]:
    name = re.sub(r"^(optax[.:])?(contrib[.:])?", "", kind)
    if name in _REFUSED:
        raise RecipeError(f"{key}: {name} cannot work here: {_REFUSED[name]}.")
    if ":" in kind:
        return plugins.resolve(kind, key)
    known = known_optimizers()
    if name not in known:
        raise RecipeError(f"{key}: unknown optimizer {kind!r}. {suggestion(name, sorted(known))}")
    return known[name]


def _groups(
    label: str, rule: Rule, members: list[Parameter], own_arguments: Mapping[str, Any] | None
) -> dict[str, Group]:
    """A rule's group, and a sparse_adam group for any tables that nothing gave a rule."""
    tables = [p for p in members if p.role == "table"]
    dense = [p for p in members if p.role != "table"]
    if rule.by_rows and dense:
        raise RecipeError(
            f"{rule.key}.kind: {rule.kind} updates the tables of trainer.SparseEmbed that are not "
            f"tied, which {listing((p.name for p in dense), 3)} is not. Put the rule in a group "
            "that matches only such tables."
        )
    shares = {label: (rule, members)}
    if tables and not rule.by_rows and (own_arguments is None or not rule.names_kind):
        bound = bind(
            ROW_RULES["sparse_adam"], own_arguments or {}, rule.key, supplied=["learning_rate"]
        )
        default = Rule(rule.key, "sparse_adam", bound, rule.settings)
        shares = {label: (rule, dense), f"{label}_tables": (default, tables)}
    return {name: _group(*share) for name, share in shares.items() if share[1]}


def _group(rule: Rule, members: list[Parameter]) -> Group:
    settings = rule.settings
    assert settings.learning_rate is not None and settings.schedule is not None
    return (RowGroup if rule.by_rows else Group)(
        kind=rule.kind,
        names=tuple(p.name for p in members),
        make=rule.make,
        learning_rate=settings.learning_rate,
        schedule=build_schedule(settings.schedule),
        clip_value=settings.clip_value,
        bounds=(settings.bounds[0], settings.bounds[1]) if settings.bounds else None,
    )
