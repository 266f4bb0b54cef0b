"""Reading images and saving checkpoints."""

import time
from pathlib import Path

import numpy as np


def jpegs_torch(folder: Path, workers: str) -> float:
    """Images a second from a DataLoader that does what torchvision's Resize and CenterCrop do."""
    import torch
    from PIL import Image, ImageOps

    paths = sorted((folder / "jpegs").glob("*/*.jpg"))

    class Images(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return 4 * len(paths)

        def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
            image = Image.open(paths[index % len(paths)])
            image.draft(None, (128, 128))  # Decoding at a smaller scale, as ours does.
            image = ImageOps.fit(image, (128, 128), Image.Resampling.BILINEAR)
            return torch.from_numpy(np.array(image)), index % 2

    loader = torch.utils.data.DataLoader(Images(), 64, shuffle=True, num_workers=int(workers))
    times = [time.perf_counter() for _ in loader]
    return 64 * (len(times) - 9) / (times[-1] - times[8])


def save_orbax(folder: Path) -> tuple[float, float]:
    """The seconds until a save in the background lets the state be changed, and until it ends.

    The state is weights, two moments and an EMA, of 100M values each. Neither compresses.
    """
    import tempfile

    import jax
    import orbax.checkpoint as ocp

    random = np.random.default_rng(0)
    state = [
        jax.device_put(random.standard_normal((2500, 2500), np.float32)) for _ in range(4 * 16)
    ]
    change = jax.jit(lambda state: [array + 1 for array in state], donate_argnums=0)
    for _ in range(3):
        began = time.perf_counter()
        state = jax.block_until_ready(change(state))
        usual = time.perf_counter() - began
    with (
        tempfile.TemporaryDirectory(dir=folder) as place,
        ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(use_compression=False)) as checkpointer,
    ):
        began = time.perf_counter()
        checkpointer.save(Path(place, "state"), args=ocp.args.PyTreeSave(state))
        state = jax.block_until_ready(change(state))
        stall = time.perf_counter() - began - usual
        checkpointer.wait_until_finished()
        return stall, time.perf_counter() - began
