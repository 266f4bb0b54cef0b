"""The peers, each with the model, batch and optimizer of our recipe. Prints one figure as JSON.

This runs in the peers' own environment: `python peers.py NAME FOLDER [ARGUMENT]...`.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np


def rate(work: Callable[[], Any], count: float, seconds: float = 3) -> float:
    """How many a second, where each call of `work` does `count`. The first calls warm up."""
    work()
    work()
    calls, began = 0, time.perf_counter()
    while calls < 2 or time.perf_counter() - began < seconds:
        work()
        calls += 1
    return calls * count / (time.perf_counter() - began)


def mlp_jax(folder: Path) -> float:
    """A hand-written loop: a scan over 100 batches gathered beforehand, donated state, an EMA."""
    import jax
    import optax

    x, y = (np.load(folder / "mlp.npz")[name] for name in "xy")
    random, sizes = np.random.default_rng(0), [(64, 128), (128, 128), (128, 10)]
    params = [(random.normal(0, a**-0.5, (a, b)).astype("f"), np.zeros(b, "f")) for a, b in sizes]
    optimizer = optax.adamw(1e-3)

    def loss(params: Any, hidden: jax.Array, labels: jax.Array) -> jax.Array:
        for w, b in params[:-1]:
            hidden = jax.nn.relu(hidden @ w + b)
        logits = hidden @ params[-1][0] + params[-1][1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        params, moments, ema = state
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, moments = optimizer.update(grads, moments, params)
        params = optax.apply_updates(params, updates)
        return (params, moments, optax.incremental_update(params, ema, 0.001)), value

    chunk = jax.jit(lambda state, batches: jax.lax.scan(step, state, batches), donate_argnums=0)
    state = params, optimizer.init(params), params

    def work() -> None:
        nonlocal state
        for _ in range(20):  # Each call's batches are gathered while the one before it runs.
            rows = random.integers(0, len(y), (100, 64))
            state, losses = chunk(state, (x[rows], y[rows]))
        np.asarray(losses).mean()

    return rate(work, 2000)


def mlp_keras(folder: Path, steps_per_execution: str) -> float:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    data = np.load(folder / "mlp.npz")
    x, y = np.tile(data["x"], (4, 1)), np.tile(data["y"], 4)
    hidden = [keras.layers.Dense(128, activation="relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10)])
    model.compile(
        keras.optimizers.AdamW(1e-3, weight_decay=1e-4),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        steps_per_execution=int(steps_per_execution),
    )
    return rate(lambda: model.fit(x, y, batch_size=64, verbose=0), len(y) / 64)


def mlp_lightning(folder: Path) -> float:
    """Batches are made beforehand, and the logger, bar and checkpoints are off."""
    import lightning
    import torch
    from torch import nn

    data = np.load(folder / "mlp.npz")
    batches = list(
        zip(
            torch.tensor(data["x"]).split(64), torch.tensor(data["y"]).long().split(64), strict=True
        )
    )
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    times = []

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = nn.Sequential(
                nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
            )

        def training_step(self, batch: Any) -> torch.Tensor:
            times.append(time.perf_counter())
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), 1e-3, weight_decay=1e-4, fused=True)

    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    lightning.Trainer(max_steps=1500, devices=1, **quiet).fit(Module(), loader)
    return (len(times) - 201) / (times[-1] - times[200])


def _gpt(mode: str, dtype: str, shape: str) -> tuple[Any, Any, Any]:
    """nanoGPT with fused attention and fused AdamW: its loss, its optimizer and its step."""
    import torch
    from torch import nn

    layers, heads, width, context, vocabulary, _ = map(int, shape.split(","))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
            pairs = (1, 3), (1, 1), (1, 4), (4, 1)
            self.qkv, self.out, self.up, self.down = (
                nn.Linear(a * width, b * width, bias=False) for a, b in pairs
            )

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            qkv = (
                self.qkv(self.norms[0](x))
                .view(len(x), context, 3, heads, -1)
                .permute(2, 0, 3, 1, 4)
            )
            mixed = nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
            x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
            return x + self.down(nn.functional.gelu(self.up(self.norms[1](x))))

    tokens, positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
    body = nn.Sequential(*(Block() for _ in range(layers)), nn.LayerNorm(width, bias=False))
    parameters = list(nn.ModuleList([tokens, positions, body]).to(device).parameters())
    for matrix in (p for p in parameters if p.dim() == 2):
        nn.init.normal_(matrix, std=0.02)
    for block in body[:-1]:
        for layer in (block.out, block.down):
            nn.init.normal_(layer.weight, std=0.02 / (2 * layers) ** 0.5)
    groups = [
        {"params": [p for p in parameters if p.dim() == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, 1e-3, (0.9, 0.99), fused=True)

    def loss(window: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            logits = body(tokens(window[:, :-1]) + positions.weight) @ tokens.weight.T
            return nn.functional.cross_entropy(logits.flatten(0, 1), window[:, 1:].flatten())

    forward = torch.compile(loss) if mode == "compiled" else loss

    def step(window: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        value = forward(window)
        value.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        return value

    return loss, optimizer, step


def gpt_torch(folder: Path, mode: str, dtype: str, shape: str) -> float:
    """Tokens a second; `mode` is "eager" or "compiled"."""
    import torch

    *_, context, vocabulary, batch = map(int, shape.split(","))
    step, device = _gpt(mode, dtype, shape)[2], "cuda" if torch.cuda.is_available() else "cpu"

    def work() -> None:
        windows = torch.randint(vocabulary, (5, batch, context + 1), device=device)
        [step(window) for window in windows][-1].item()

    return rate(work, 5 * batch * context, seconds=5)


def nanogpt_torch(folder: Path, mode: str, text: str) -> float:
    """The loss over the held-out tenth, after the 2,000 steps of nanoGPT's example for CPUs."""
    import torch

    torch.manual_seed(0)
    loss, optimizer, step = _gpt(mode, "float32", "4,4,128,64,65,12")
    tokens = torch.tensor(np.unique(list(Path(text).read_text()), return_inverse=True)[1])
    train, heldout = tokens[: int(0.9 * len(tokens))], tokens[int(0.9 * len(tokens)) :]
    for done in range(2000):
        cosine = 0.55 + 0.45 * np.cos(np.pi * (done - 100) / 1900)
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * float((done + 1) / 101 if done < 100 else cosine)
        step(train[torch.randint(len(train) - 64, (12, 1)) + torch.arange(65)])
    with torch.no_grad():
        parts = heldout.unfold(0, 65, 64).split(64)
        return float(sum(loss(part) * len(part) for part in parts) / sum(map(len, parts)))


def _pretrained(model: str, dtype: str) -> Any:
    import torch
    import transformers

    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
    return loaded.to("cuda" if torch.cuda.is_available() else "cpu")


def lora_peft(folder: Path, model: str, dtype: str, batch: str, context: str) -> float:
    import peft
    import torch

    layers = ["q_proj", "k_proj", "v_proj", "o_proj"]
    adapted = peft.get_peft_model(
        _pretrained(model, dtype), peft.LoraConfig(r=8, lora_alpha=16, target_modules=layers)
    )
    optimizer = torch.optim.AdamW(
        [p for p in adapted.train().parameters() if p.requires_grad], fused=True
    )

    def work() -> None:
        tokens = torch.randint(256, (int(batch), int(context)), device=adapted.device)
        loss = adapted(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return rate(work, int(batch) * int(context), seconds=10)


def generate_transformers(folder: Path, model: str, tokens: str) -> float:
    """Tokens a second from the third on, as for ours, so that neither pays for the prompt."""
    import torch

    loaded, count = _pretrained(model, "float32"), int(tokens)
    prompt = torch.arange(100, 108, device=loaded.device)[None]
    times = []
    clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    loaded.generate(prompt, max_new_tokens=4)
    with torch.inference_mode():
        loaded.generate(prompt, **lengths, do_sample=False, streamer=clock)
    return (len(times) - 4) / (times[-1] - times[3])


def batch_transformers(folder: Path, model: str, tokens: str, cache: str) -> float:
    """Tokens a second for the prompts of prompts.json, with their cost, once it is warm."""
    import torch

    loaded = _pretrained(model, "float32")
    prompts = json.loads((folder / "prompts.json").read_text())
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(p)) + p for p in prompts], device=loaded.device)
    settings = {"min_new_tokens": int(tokens), "max_new_tokens": int(tokens), "do_sample": False}
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        with torch.inference_mode():
            loaded.generate(ids, attention_mask=ids > 0, cache_implementation=cache, **settings)
        seconds.append(time.perf_counter() - began)
    return len(prompts) * int(tokens) / min(seconds)


def jpegs_torch(folder: Path, workers: str) -> float:
    """Images a second from a DataLoader that does what torchvision's Resize and CenterCrop do."""
    import torch
    from PIL import Image, ImageOps

    paths = sorted((folder / "jpegs").glob("*/*.jpg"))

    class Pictures(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return 4 * len(paths)

        def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
            image = Image.open(paths[index % len(paths)])
            image.draft(None, (128, 128))  # Decoding at a smaller scale, as ours does.
            image = ImageOps.fit(image, (128, 128), Image.Resampling.BILINEAR)
            return torch.from_numpy(np.array(image)), index % 2

    loader = torch.utils.data.DataLoader(Pictures(), 64, shuffle=True, num_workers=int(workers))
    times = [time.perf_counter() for _ in loader]
    return 64 * (len(times) - 9) / (times[-1] - times[8])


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


def dqn_rejax(folder: Path, seeds: str = "1") -> float:
    """The recipe's network, and its 49,000 updates of 128 over 500,000 environment steps.

    rejax updates once for each step of its environments, so it gets ten of them side by side.
    """
    import jax
    import rejax

    algorithm = rejax.DQN.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "relu"},
        total_timesteps=500_000,
        eval_freq=500_000,
        num_envs=10,
        num_epochs=1,
        buffer_size=10_000,
        fill_buffer=10_000,
        batch_size=128,
        learning_rate=2.5e-4,
        gamma=0.99,
        target_update_freq=500,
        exploration_fraction=0.5,
        ddqn=False,
        skip_initial_evaluation=True,
    )
    algorithm = algorithm.replace(agent=algorithm.agent.clone(hidden_layer_sizes=(120, 84)))
    train, keys = algorithm.train, jax.random.PRNGKey(0)
    if int(seeds) > 1:
        keys = jax.random.split(keys, int(seeds))  # Spread over the devices, as our lanes are.
        train, keys = jax.pmap(jax.vmap(train)), keys.reshape(jax.device_count(), -1, 2)
        return float(train(keys)[1][1].mean())
    _, (_, returns) = jax.jit(train)(keys)
    return float(returns.mean())


def ppo_rejax(folder: Path) -> float:
    """The recipe's networks and settings. rejax has no schedule, which can only save it time."""
    import jax
    import rejax

    algorithm = rejax.PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        total_timesteps=99_840,
        eval_freq=99_840,
        num_envs=8,
        num_steps=32,
        num_epochs=20,
        num_minibatches=1,
        learning_rate=1e-3,
        max_grad_norm=0.5,
        gamma=0.98,
        gae_lambda=0.8,
        ent_coef=0.0,
        skip_initial_evaluation=True,
    )
    _, (_, returns) = jax.jit(algorithm.train)(jax.random.PRNGKey(0))
    return float(returns.mean())


def sac_rejax(folder: Path) -> float:
    """The recipe's networks, and its 20,000 updates of 128, one for each environment step."""
    import jax
    import rejax

    algorithm = rejax.SAC.create(
        env="Pendulum-v1",
        hidden_layer_sizes=(64, 64),
        agent_kwargs={"activation": "relu"},
        total_timesteps=20_000,
        eval_freq=20_000,
        num_envs=1,
        num_epochs=1,
        buffer_size=20_000,
        fill_buffer=0,
        batch_size=128,
        learning_rate=1e-3,
        gamma=0.99,
        polyak=0.995,
        skip_initial_evaluation=True,
    )
    _, (_, returns) = jax.jit(algorithm.train)(jax.random.PRNGKey(0))
    return float(returns.mean())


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


def _encoder(name: str, batch: int) -> tuple[Any, dict[str, Any]]:
    import torch
    import transformers

    labels = {"labels": torch.arange(batch) % 2}
    if "dinov2" in name:
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        return model, labels | {"pixel_values": torch.randn(batch, 3, 224, 224)}
    tokens = torch.randint(1000, 9000, (batch, 64))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return model, labels | {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def encoder_torch(folder: Path, name: str, batch: str) -> float:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, inputs = _encoder(name, int(batch))
    inputs = {key: tensor.to(device) for key, tensor in inputs.items()}
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), 2e-5, fused=True)

    def work() -> None:
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return rate(work, 1, 6)


def encoder_trainer(folder: Path, name: str, batch: str) -> float:
    import transformers

    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **named: Any) -> None:
            times.append(time.perf_counter())

    model, inputs = _encoder(name, int(batch))
    rows = [{key: tensor[n] for key, tensor in inputs.items()} for n in range(int(batch))]
    settings = transformers.TrainingArguments(
        str(folder / "trainer"),
        per_device_train_batch_size=int(batch),
        max_steps=12,
        max_grad_norm=0,
        save_strategy="no",
        disable_tqdm=True,
    )
    transformers.Trainer(model, settings, train_dataset=rows * 12, callbacks=[Clock()]).train()
    return (len(times) - 3) / (times[-1] - times[2])


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])))
