"""From [optimizer] to an Optimizer: finding each rule, and sharing the parameters among groups."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax.numpy as jnp
import optax

from trainer.config import schema
from trainer.config.errors import Problems, RecipeError, listing, suggestion
from trainer.core.engine.assembly import optax_rules, plugins
from trainer.core.engine.assembly.arguments import Bound, bind, parameters_of
from trainer.core.engine.assembly.curves import following, of_table, own_function
from trainer.core.engine.assembly.layer_decay import layer_scales
from trainer.core.engine.host import notices
from trainer.core.engine.learner.curves import Curve
from trainer.core.engine.learner.optimizer import Group, Optimizer
from trainer.core.engine.learner.schedules import build_schedule
from trainer.core.engine.native import adam
from trainer.core.engine.parameters.names import Parameter, select
from trainer.core.engine.sparse.native import NativeRowGroup
from trainer.core.engine.sparse.optimizer import RowGroup, optimizer_of
from trainer.core.engine.sparse.rows import ROW_RULES, RowRule

_OURS = ("learning_rate", "clip_value")  # The floats of a rule that are not its own arguments.


@dataclass(frozen=True)
class Rule:
    """The settings of [optimizer] or of one group, after inheritance."""

    key: str
    kind: str
    bound: Bound
    settings: schema.Rule
    names_kind: bool = True
    curves: Mapping[str, Curve] = field(default_factory=dict)
    native: bool = False

    @cached_property
    def by_rows(self) -> bool:
        return isinstance(self.bound(learning_rate=1.0), RowRule)

    @property
    def rate_is_a_factor(self) -> bool:
        return _rate_is_a_factor(self.bound.factory)

    def make(self, members: Sequence[Parameter], rate: Any, **now: Any) -> Any:
        """The rule at this rate, with the values that its scheduled arguments have `now`.

        One that takes no rate has its updates scaled by it.
        """
        bound = replace(self.bound, arguments=self.bound.arguments | now)
        factory = bound.factory
        factor = rate / (self.settings.learning_rate or 1)
        arguments = optax_rules.step_arguments(factory, bound.arguments, members, factor)
        made = optax_rules.mended(factory, bound(learning_rate=rate, **arguments))
        if self.native:
            made = adam.with_kernel(factory, made, rate, bound.arguments | arguments)
        if not (self.by_rows or isinstance(made, optax.GradientTransformation)):
            raise RecipeError(f"{self.key}.kind: it must return an optax.GradientTransformation.")
        return (
            made if self.bound.asks_for("learning_rate") else optax.chain(made, optax.scale(rate))
        )


def read_rules(settings: schema.Optimizer) -> tuple[tuple[Rule, ...], dict[str, Any]]:
    """The main rule and then each group's, checked, and the main one's defaults by dotted key."""
    problems = Problems()
    rules = []
    defaults = {}
    with problems.collect():
        rate = _default_rate(find_rule(settings.kind, "optimizer.kind"))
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


def _rate_is_a_factor(factory: Any) -> bool:
    takes_none = callable(factory) and "learning_rate" not in parameters_of(factory)
    return takes_none or factory in optax_rules.RATE_IS_A_FACTOR


def _default_rate(factory: Any) -> float:
    if not callable(factory) or _rate_is_a_factor(factory):
        return 1.0
    default = parameters_of(factory)["learning_rate"].default
    return default if isinstance(default, float) else optax_rules.DEFAULT_RATE


def build_optimizer(
    settings: schema.Optimizer,
    parameters: Sequence[Parameter],
    frozen: set[str],
    curves: Mapping[str, Curve] | None = None,
    layer_decay: schema.LayerDecay | None = None,
    native: bool = False,
    trained_since: Mapping[str, int] | None = None,
) -> Optimizer:
    problems = Problems()
    curves = dict(curves or {})
    clip_norm = curves.pop("optimizer.clip_norm", settings.clip_norm)
    rules = _with_curves(read_rules(settings)[0], settings, curves)
    rules = [replace(rule, native=native) for rule in rules]
    learnable = [p for p in parameters if p.learnable]
    trained = [p for p in learnable if p.name not in frozen]
    if not trained:
        raise RecipeError(
            "params.freeze: no parameter is left to train."
            if frozen
            else "model: it has no nnx.Param to train."
        )
    groups: dict[str, Group] = {}
    for rule in rules:
        for name, patterns in optax_rules.masks(rule.bound.factory, rule.bound.arguments).items():
            select(learnable, patterns, f"{rule.key}.{name}")
    for index, (rule, group) in enumerate(zip(rules[1:], settings.groups, strict=True)):
        with problems.collect():
            matched = select(learnable, [group.match], f"{rule.key}.match")
            members = [p for p in trained if p.name in matched]
            trained = [p for p in trained if p.name not in matched]
            if matched - frozen and not members:
                raise RecipeError(
                    f"{rule.key}.match: all that '{group.match}' matches is in an earlier group, "
                    "and the first match wins. Put this group first, or remove it."
                )
            for label, cohort in _cohorts(f"group{index}", members, trained_since or {}).items():
                groups |= _groups(label, rule, cohort, group)
    with problems.collect():
        for label, cohort in reversed(_cohorts("main", trained, trained_since or {}).items()):
            groups = _groups(label, rules[0], cohort, None) | groups
    problems.raise_any()
    if layer_decay:
        scales = layer_scales(layer_decay, learnable, [rule.kind for rule in rules])
        groups = {label: replace(group, scales=scales) for label, group in groups.items()}
    return optimizer_of(groups, clip_norm)


def _cohorts(
    label: str, members: list[Parameter], since: Mapping[str, int]
) -> dict[str, list[Parameter]]:
    """Weights that began to train later count their updates apart, as bias correction needs."""
    steps = sorted({since.get(p.name, 0) for p in members})
    return {
        label if step == steps[0] else f"{label}@{step}": [
            p for p in members if since.get(p.name, 0) == step
        ]
        for step in steps
    }


def _with_curves(
    rules: Sequence[Rule], settings: schema.Optimizer, curves: Mapping[str, Curve]
) -> list[Rule]:
    """A group follows those of the main rule's curves whose keys it would inherit."""
    main = of_table(curves, "optimizer")
    found = [replace(rules[0], curves=main)]
    for rule, group in zip(rules[1:], settings.groups, strict=True):
        own = group.model_dump(exclude_none=True)
        names = [
            n for n in main if n not in own and (rule.kind == settings.kind or n == "learning_rate")
        ]
        found.append(replace(rule, curves={n: main[n] for n in names} | of_table(curves, rule.key)))
    for rule in found:
        following(rule.bound, {n: c for n, c in rule.curves.items() if n not in _OURS})
    return found


def rate_schedule(settings: schema.Schedule, key: str) -> optax.Schedule:
    if ":" not in settings.kind:
        return build_schedule(settings)
    bound = own_function(settings.kind, settings.arguments, f"{key}.schedule", "steps")
    length = {"steps": settings.steps} if bound.asks_for("steps") else {}
    return build_schedule(settings, partial(bound.partial, **length))


def _group_rule(key: str, kind: str, group: schema.Group, main: schema.Optimizer) -> Rule:
    same = kind == main.kind
    inherited = ("learning_rate", "schedule", *(("clip_value", "bounds") if same else ()))
    unset = {name: getattr(main, name) for name in inherited if getattr(group, name) is None}
    factory = find_rule(kind, f"{key}.kind")
    main_factory = find_rule(main.kind, "optimizer.kind")
    factors = [each in optax_rules.RATE_IS_A_FACTOR for each in (factory, main_factory)]
    if "learning_rate" in unset and factors[0] != factors[1]:
        unset["learning_rate"] = _default_rate(factory)  # A factor is no rate, nor a rate a factor.
    arguments = {**(main.arguments if same else {}), **group.arguments}
    return _rule(key, kind, arguments, group.model_copy(update=unset), group.kind is not None)


def _rule(
    key: str,
    kind: str,
    arguments: Mapping[str, Any],
    settings: schema.Rule,
    names_kind: bool = True,
) -> Rule:
    factory = find_rule(kind, f"{key}.kind")
    for_schedule = optax_rules.schedule_arguments(
        factory, settings.schedule or schema.Schedule(), key
    )
    bound = bind(
        factory,
        {**for_schedule, **arguments},
        key,
        supplied=["learning_rate"],
        fields=type(settings).model_fields,
        types=optax_rules.argument_types(factory),
    )
    if any(bound.arguments[name] != value for name, value in for_schedule.items()):
        raise RecipeError(
            f"{key}: under a warm-up, {kind} needs {listing(f'{n} = true' for n in for_schedule)}."
        )
    return Rule(key, kind, bound, settings, names_kind)


def find_rule(kind: str, key: str) -> Callable[..., Any]:
    name = re.sub(r"^(optax[.:])?(contrib[.:])?", "", kind)
    if name in optax_rules.REFUSED:
        raise RecipeError(f"{key}: {name} cannot work here: {optax_rules.REFUSED[name]}.")
    if ":" in kind:
        return plugins.resolve(kind, key)
    known = optax_rules.known_optimizers()
    if name not in known:
        raise RecipeError(f"{key}: unknown optimizer {kind!r}. {suggestion(name, sorted(known))}")
    return known[name]


def _groups(
    label: str, rule: Rule, members: list[Parameter], own: schema.Group | None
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
    if tables and not rule.by_rows and (own is None or not rule.names_kind):
        bound = bind(
            ROW_RULES["sparse_adam"],
            own.arguments if own else {},
            rule.key,
            supplied=["learning_rate"],
        )
        settings = rule.settings
        if rule.rate_is_a_factor and (own is None or own.learning_rate is None):
            rate = optax_rules.DEFAULT_RATE * (settings.learning_rate or 0)
            settings = settings.model_copy(update={"learning_rate": rate})
        taken = (*_OURS, *(own.arguments if own else ()))
        curves = {name: curve for name, curve in rule.curves.items() if name in taken}
        default = Rule(rule.key, "sparse_adam", bound, settings, curves=curves, native=rule.native)
        shares = {label: (rule, dense), f"{label}_tables": (default, tables)}
    return {name: _group(*share) for name, share in shares.items() if share[1]}


def _group(rule: Rule, members: list[Parameter]) -> Group:
    settings = rule.settings
    assert settings.learning_rate is not None and settings.schedule is not None
    schedule = rate_schedule(settings.schedule, rule.key)
    warmup = settings.schedule.warmup_steps
    if caution := optax_rules.FRAGILE.get(rule.bound.factory):
        notices.warn(f"{rule.key}: {rule.kind} {caution}.")
    if warmup and rule.bound.factory in optax_rules.WARMS_ITSELF_UP:
        notices.say(
            f"{rule.key}: {rule.kind} makes its own warm-up, so it starts at the peak rate."
        )
        schedule = partial(lambda curve, step: curve(jnp.maximum(step, warmup)), schedule)
    of_rows = NativeRowGroup if rule.native else RowGroup
    return (of_rows if rule.by_rows else Group)(
        kind=rule.kind,
        names=tuple(p.name for p in members),
        make=partial(rule.make, members),
        learning_rate=settings.learning_rate,
        schedule=schedule,
        clip_value=settings.clip_value,
        bounds=(settings.bounds[0], settings.bounds[1]) if settings.bounds else None,
        knows_rate=rule.bound.asks_for("learning_rate"),
        curves=rule.curves,
    )
