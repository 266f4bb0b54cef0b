"""Time a save of 100M parameters to a disk and to a bucket, beside a plain upload of 400 MB.

python scripts/benchmarks/bucket.py s3://BUCKET      # an empty one, in which this leaves 2.4 GB
"""

import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import jax
import jax.numpy as jnp
import obstore

from trainer.config.places import user_path
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.staging import staging_for
from trainer.core.tools.buckets import client


def main(bucket: str, scratch: str) -> None:
    arrays.import_orbax()
    state = {f"model/{n}": jax.random.normal(jax.random.key(n), (10**7,)) for n in range(10)}
    change = jax.jit(lambda state: jax.tree.map(jnp.negative, state), donate_argnums=0)
    state = jax.block_until_ready(change(state))
    plain = Path(scratch, "plain")
    plain.write_bytes(os.urandom(4 * 10**8))
    for turn in range(3):
        for place in (f"{scratch}/{turn}", f"{bucket}/{turn}"):
            folder = RunFolder(user_path(place))
            with folder.store.locked():
                began = time.monotonic()
                staged = folder.staging / 1
                written = staging_for(folder, ExitStack()).start(staged, staged, state, 600)
                state = jax.block_until_ready(change(state))
                stall = time.monotonic() - began
                written()
                staged.commit_to(folder.frozen / 1)
                folder.store.flush()
            print(f"{place}: stalled {stall:.2f} s, saved in {time.monotonic() - began:.2f} s")
        began = time.monotonic()
        obstore.put(client.connect(bucket), f"plain-{turn}", plain)
        print(f"a plain upload: {time.monotonic() - began:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], folder)
