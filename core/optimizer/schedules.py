"""Schedules: the factor on a learning rate after a given number of updates."""

import jax.numpy as jnp
import optax

from trainer.config.schema import Schedule


def build_schedule(settings: Schedule) -> optax.Schedule:
    """A rise from 0 to 1 over the warm-up, then the kind's curve; it holds its last value."""
    warmup = settings.warmup_steps
    length = max((settings.steps or 0) - warmup, 1)
    final = settings.final_fraction
    curve: optax.Schedule
    match settings.kind:
        case "constant":
            curve = optax.constant_schedule(1.0)
        case "linear":
            curve = optax.linear_schedule(1.0, final, length)
        case "cosine":
            curve = optax.cosine_decay_schedule(1.0, length, final)
        case "warmup_stable_decay":
            decay = min(settings.decay_steps or max((settings.steps or 0) // 5, 1), length)
            curve = optax.linear_schedule(1.0, final, decay, transition_begin=length - decay)
        case "inverse_sqrt":
            start = max(warmup, 1)
            curve = lambda count: jnp.maximum(  # noqa: E731
                jnp.sqrt(start / (start + jnp.maximum(count, 0))), final
            )
    if not warmup:
        return curve
    return optax.join_schedules([optax.linear_schedule(0.0, 1.0, warmup), curve], [warmup])
