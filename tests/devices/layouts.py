"""Trains r.toml on 1, 2 and 4 simulated devices, and prints each device's share under fsdp."""

import json
from collections import Counter

import jax
import pytest

import trainer
from trainer.core.loop.loop import Loop

run, states = Loop.run, []
Loop.run = lambda loop: (states.append(shares(loop.state)), run(loop))[1]


def shares(state):
    held = Counter()
    for array in jax.tree.leaves(state):
        held.update({shard.device: shard.data.nbytes for shard in array.addressable_shards})
    return [size / sum(array.nbytes for array in jax.tree.leaves(state)) for size in held.values()]


with pytest.raises(trainer.InputError, match=r"does not divide among 4 devices.* such as 16"):
    trainer.run("r.toml", set={"run.batch_size": 10})
for count, sharding in ((1, "data"), (2, "data"), (2, "fsdp"), (4, "data")):
    trainer.run(
        "r.toml", f"{count}-{sharding}", {"devices.count": count, "devices.sharding": sharding}
    )
# The last begins on one device and moves to four, then is made whole there from the start.
trainer.run("r.toml", "4-fsdp", {"devices.count": 1}, stop_at=3)
trainer.resume("4-fsdp", {"devices.count": 4, "devices.sharding": "fsdp"})
trainer.run("r.toml", "new", {"devices.sharding": "fsdp"}, stop_at=0)
print(json.dumps(states[-2] + states[-1]))
