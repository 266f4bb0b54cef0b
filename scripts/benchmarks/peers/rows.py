"""Updates of a large embedding table, and the memory's own limit."""

from pathlib import Path
from typing import Any

import numpy as np
from timing import rate


def rows_torch(folder: Path, rows: str) -> float:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids, y = (
        torch.tensor(np.load(folder / f"rows{rows}/{name}.npy"), device=device) for name in "xy"
    )
    table = torch.nn.Embedding(int(rows), 16, sparse=True, device=device)
    torch.nn.init.uniform_(table.weight, -0.01, 0.01)
    head = torch.nn.Linear(16, 1, device=device)
    optimizers = (
        torch.optim.SparseAdam(table.parameters()),
        torch.optim.Adam(head.parameters(), fused=True),
    )

    def work() -> None:
        for some_ids, some_y in zip(ids.split(1024), y.split(1024), strict=True):
            loss = (head(table(some_ids).sum(1))[:, 0] - some_y).square().mean()
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        loss.item()

    return rate(work, len(y) / 1024)


def rows_fbgemm(folder: Path, rows: str, rule: str) -> float:
    """FBGEMM's pooled lookup, whose backward pass updates the rows. `rule` is one of its own."""
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    ids, y = (torch.tensor(np.load(folder / f"rows{rows}/{name}.npy")) for name in "xy")
    place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    table = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(int(rows), 16, *place)], optimizer=fbgemm.OptimType[rule], learning_rate=1e-3
    )
    head = torch.nn.Linear(16, 1)
    optimizer = torch.optim.Adam(head.parameters(), fused=True)
    ids, offsets = ids.long(), torch.arange(1025) * ids.shape[1]

    def work() -> None:
        for some_ids, some_y in zip(ids.split(1024), y.split(1024), strict=True):
            (head(table(some_ids.view(-1), offsets))[:, 0] - some_y).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return rate(work, len(y) / 1024)


def random_reads(folder: Path) -> float:
    """Lines of 64 bytes a second, read at random from 2 GB by all the cores."""
    import torch

    table, read = torch.ones(2**25, 16), torch.empty(2**14, 16)
    batches = torch.randint(len(table), (256, len(read)))
    return rate(lambda: [torch.index_select(table, 0, ids, out=read) for ids in batches], 2**22)


def rows_optax(folder: Path, rows: str) -> float:
    """Dense Adam on the same table, in a bare step with donated state."""
    import jax
    import optax

    ids, y = (np.load(folder / f"rows{rows}/{name}.npy")[:1024] for name in "xy")
    table = jax.random.uniform(jax.random.key(0), (int(rows), 16), minval=-0.01, maxval=0.01)
    params = table, np.full(16, 0.1, "f"), np.float32(0)
    optimizer = optax.adam(1e-3)

    def loss(params: Any, ids: jax.Array) -> jax.Array:
        return ((params[0][ids].sum(1) @ params[1] + params[2] - y) ** 2).mean()

    def step(state: Any, ids: jax.Array) -> Any:
        updates, moments = optimizer.update(jax.grad(loss)(state[0], ids), state[1])
        return optax.apply_updates(state[0], updates), moments

    compiled, state = jax.jit(step, donate_argnums=0), (params, optimizer.init(params))

    def work() -> None:
        nonlocal state
        state = jax.block_until_ready(compiled(state, ids))

    return rate(work, 1)
