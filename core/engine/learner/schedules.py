"""Schedules: the factor on a learning rate after a given number of updates."""

import jax.numpy as jnp
import optax

from trainer.config.schema import Schedule


def build_schedule(settings: Schedule, own: optax.Schedule | None = None) -> optax.Schedule:
    """A rise from 0 to 1 over the warm-up, then the kind's curve; it holds its last value.

    A function of the user's `own` gets the step itself, and the warm-up scales it.
    """
    warmup = settings.warmup_steps
    rise = optax.linear_schedule(0.0, 1.0, warmup) if warmup else optax.constant_schedule(1.0)
    if own:
        return _cooled(lambda step: rise(step) * own(step), settings.cooldown)
    curve = CURVES[settings.kind](settings, max((settings.steps or 0) - warmup, 1))
    return _cooled(
        optax.join_schedules([rise, curve], [warmup]) if warmup else curve, settings.cooldown
    )


def _cooled(schedule: optax.Schedule, cooldown: list[int] | None) -> optax.Schedule:
    if cooldown is None:
        return schedule
    start, end = cooldown
    fall = optax.linear_schedule(1.0, 0.0, end - start, start)
    return lambda step: schedule(jnp.minimum(step, start)) * fall(step)


def _stable_then_decay(settings: Schedule, length: int) -> optax.Schedule:
    decay = min(settings.decay_steps or max((settings.steps or 0) // 5, 1), length)
    return optax.linear_schedule(1.0, settings.final_fraction, decay, length - decay)


def _inverse_sqrt(settings: Schedule, length: int) -> optax.Schedule:
    start = max(settings.warmup_steps, 1)
    floor = settings.final_fraction
    return lambda count: jnp.maximum(jnp.sqrt(start / (start + jnp.maximum(count, 0))), floor)


# Each makes the curve that follows the warm-up. Those that end take the run's length by default.
ENDING = {
    "linear": lambda s, length: optax.linear_schedule(1.0, s.final_fraction, length),
    "cosine": lambda s, length: optax.cosine_decay_schedule(1.0, length, s.final_fraction),
    "warmup_stable_decay": _stable_then_decay,
}
CURVES = {
    "constant": lambda *_: optax.constant_schedule(1.0),
    "inverse_sqrt": _inverse_sqrt,
    **ENDING,
}
