"""Trains r.toml on one and on 8 simulated devices, and prints each device's share of the state."""

import json
from collections import Counter
from pathlib import Path

import jax
import pytest

import trainer
from trainer.core.engine.loop.driver import Driver

run, states = Driver.run, {}
Driver.run = lambda driver: (states.update({name: shares(driver.states[0])}), run(driver))[1]


def shares(state):
    held = Counter()
    for array in jax.tree.leaves(state):
        held.update({shard.device: shard.data.nbytes for shard in array.addressable_shards})
    return [size / sum(array.nbytes for array in jax.tree.leaves(state)) for size in held.values()]


rules = json.loads(Path("rules.json").read_text())
layouts = {
    "one": {"devices.count": 1},
    "data": {},
    "fsdp": {"devices.sharding": "fsdp"},
    "mesh": {"devices.mesh": {"data": 2, "model": 4}, "devices.rules": rules},
}
with pytest.raises(trainer.InputError, match=r"does not divide among 8 devices.* such as 16"):
    trainer.run("r.toml", set={"run.batch_size": 10})
for name in layouts:
    trainer.run("r.toml", name, layouts[name])
name = "moved"
trainer.run("r.toml", name, layouts["one"], stop_at=2)
trainer.resume(name, layouts["fsdp"] | {"devices.count": 8}, stop_at=4)
trainer.resume(name, layouts["mesh"] | {"devices.sharding": "data"})
print(json.dumps(states))
