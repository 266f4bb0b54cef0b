"""Our side of scripts/check_gpu.py: a logger that times a run, and as a script, generation."""

import json
import math
import os
import sys
import time
from typing import Any

import jax
import numpy as np
from benchmarks.peers.timing import rate, wait_for_turn
from flax import nnx

from trainer.config.schema import Devices
from trainer.core.engine.devices.machine import find_layout
from trainer.core.kits.language.models.llama import Llama
from trainer.core.kits.language.tasks import generation, sampling

_WARM = 3  # Records. By then each of a run's programs has been compiled.
_AHEAD = 3  # Records whose steps may have been taken while the run waited for its turn.
_SECONDS = 4


class Stopwatch:
    """Prints the examples a second by the wall clock, and ends the process with no checkpoint."""

    def __init__(self, recipe: dict[str, Any]) -> None:
        self.batch = recipe["run"]["batch_size"]
        self.arrivals: list[tuple[int, float]] = []

    def __call__(self, record: dict[str, Any]) -> None:
        assert math.isfinite(record["train/loss"]), record
        self.arrivals.append((record["step"], time.perf_counter()))
        if len(self.arrivals) == _WARM:
            wait_for_turn()
        if len(timed := self.arrivals[_WARM + _AHEAD :]) > 3:
            steps, seconds = np.subtract(timed[-1], timed[0])
            if seconds > _SECONDS:
                print(self.batch * steps / seconds, file=sys.__stdout__, flush=True)
                os._exit(0)


def decode(shape: dict[str, Any], batch: int, length: int) -> float:
    """Greedy tokens a second, for answers as long as their prompts, with the prompts' cost."""
    hardware = find_layout(Devices()).hardware
    model = Llama(
        **shape, context=8192, param_dtype="bfloat16", hardware=hardware, rngs=nnx.Rngs(0)
    )
    sampler = generation.Sampler(shape["vocabulary"], temperature=0)
    generator = generation.Generator(sampler, (), model.context)
    prompts = np.random.default_rng(0).integers(sampler.size, size=(batch, length)).tolist()

    def work() -> None:
        found = sampling.answers(model, generator, prompts, jax.random.key(0), length)
        assert sum(map(len, found)) == batch * length

    return rate(work, batch * length)


if __name__ == "__main__":
    print(decode(*map(json.loads, sys.argv[1:])))
