"""Random keys, each a pure function of the run's key, its purpose, and a number or a name."""

import zlib

import jax

# They lie far above the counters with which NNX folds the same key to draw the first weights.
INIT, TRAIN, EVALUATE, HOOK, COLLECT = range(2**30, 2**30 + 5)


def key_for(run_key: jax.Array, purpose: int, number: jax.Array | int) -> jax.Array:
    return jax.random.fold_in(
        jax.random.fold_in(jax.random.wrap_key_data(run_key), purpose), number
    )


def named(key: jax.Array, name: str) -> jax.Array:
    return jax.random.fold_in(key, zlib.crc32(name.encode())) if name else key
