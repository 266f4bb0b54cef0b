"""Lowers and loads each different program once, however many of the tests' runs trace it.

Every run still traces its own step. It reuses an earlier lowering only if the trace is the same in
every operation, constant and sharding.
"""

import hashlib

import jax
import numpy as np
from jax.extend import core

lower, known = jax.stages.Traced.lower, {}


def describe(value, seen):
    if isinstance(value, tuple | list):
        return [describe(item, seen) for item in value]
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        if id(value) not in seen:
            seen[id(value)] = hashlib.sha256(repr(program(value, seen)).encode()).hexdigest()
        return seen[id(value)]
    if isinstance(value, np.ndarray | jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(value) if is_key else value).tobytes()
    return repr(value)


def program(closed, seen):
    jaxpr = getattr(closed, "jaxpr", closed)
    numbers = {}

    def named(variables):
        return [
            (
                v.aval,
                describe(np.asarray(v.val), seen)
                if isinstance(v, core.Literal)
                else numbers.setdefault(v, len(numbers)),
            )
            for v in variables
        ]

    parts = [
        describe(getattr(closed, "consts", ()), seen),
        named([*jaxpr.constvars, *jaxpr.invars]),
    ]
    for equation in jaxpr.eqns:
        # A custom derivative has no part in a program that is not differentiated any further.
        params = [item for item in equation.params.items() if item[0] != "jvp_jaxpr_fun"]
        variables = named([*equation.invars, *equation.outvars])
        parts.append((equation.primitive.name, variables, describe(params, seen)))
    return [*parts, named(jaxpr.outvars)]


def lower_once(traced, **options):
    placed = [(a.sharding, a.committed) for a in traced._meta_tys_flat]
    trees = traced.in_tree, traced.out_tree
    key = repr(describe([list(traced._params.items()), traced._consts, placed, trees, options], {}))
    if key not in known:
        known[key] = lower(traced, **options)
    return known[key]


jax.stages.Traced.lower = lower_once
