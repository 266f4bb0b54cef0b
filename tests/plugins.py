"""Models, losses and sources as users would write them."""

import builtins

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

import trainer

# Shared by every copy of this file that a run loads.
seen = vars(builtins).setdefault("seen_by_plugins", [])


class Line(nnx.Module):
    def __init__(self, start: float = 0.5, dtype: str = "float32"):
        self.w = nnx.Param(jnp.full(4, start, dtype))
        self.b = nnx.Param(jnp.zeros(()))

    def __call__(self, x):
        seen.append(("dtypes", x.dtype.name, self.w[...].dtype.name))
        return x @ self.w[...] + self.b[...]


class Holder(nnx.Module):
    def __init__(self, rows, **children):
        self.w = nnx.Param(jnp.zeros((rows, 2)))
        for name, child in children.items():
            setattr(self, name, child)


def nested():
    return Holder(3, foo=Holder(5, bar=Holder(1)))


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.tokens = nnx.Embed(10, 4, rngs=rngs)
        self.head = nnx.Embed(10, 4, rngs=rngs)
        self.head.embedding = self.tokens.embedding
        self.norm = nnx.BatchNorm(4, rngs=rngs)


class Bare(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.ones(2))
        self.t = jnp.ones(3)


class Annotated(nnx.Module):
    def __init__(self, rngs):
        start = nnx.with_partitioning(nnx.initializers.zeros, (None, "model"))
        self.dense = nnx.Linear(4, 3, kernel_init=start, rngs=rngs)

    def __call__(self, x):
        return self.dense(x)


class Old(linen.Module):
    width: int = 8

    @linen.compact
    def __call__(self, x, train: bool):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.5)(linen.Dense(self.width)(x))
        return linen.Dense(3)(linen.Dropout(0.1, deterministic=not train)(linen.relu(x)))


class OnlyX(nnx.Module):
    def __init__(self, spec: trainer.DataSpec, rngs):
        self.dense = nnx.Linear(spec.example["x"].shape[0], spec.outputs, rngs=rngs)

    def __call__(self, x):
        return self.dense(x)


class Bags(nnx.Module):
    """Two lookups in one table: padded lists, and ids computed from them."""

    def __init__(self, rngs, rows: int = 30, features: int = 3, init_range: float = 0.5, how=""):
        self.embed = trainer.SparseEmbed(rows, features, init_range, padding_id=-1, rngs=rngs)
        self.scale = nnx.Param(jnp.ones(()))
        self.how = how
        if how == "tie":
            self.twin = self.embed.table

    def __call__(self, x):
        lookup = jax.vmap(self.embed) if self.how == "vmap" else self.embed
        total = lookup(x).sum(axis=1) + 2 * self.embed(x[:, 0] // 2)
        if self.how in ("read", "tie"):
            total += self.embed.table[...].mean()
        return self.scale[...] * total


def row_gradient(model, batch):
    return model.embed(batch["x"][:, 0]) @ jnp.arange(1.0, 11) + 0 * model.scale[...]


def descend(model, batch):
    """The gradient is -1 for each of w."""
    return -model.w[...].astype(jnp.float32).sum()


def tokens(model, batch):
    errors = (model(batch["x"]) - batch["y"]) ** 2
    return trainer.Loss(errors, batch["mask"], {"size": jnp.abs(batch["y"])})


def distil(model, batch, targets, key, step, strength: float = 1.0):
    seen.append(("traced",))
    gap = model(batch["x"]) - targets["ema"](batch["x"])
    values = (model(batch["x"]) - batch["y"]) ** 2 + strength * gap**2
    return trainer.Loss(values, metrics={"step": step, "noise": jax.random.uniform(key)})


def spoiled(model, batch, step, at: int = 13, how: str = "loss"):
    values = (model(batch["x"]) - batch["y"]) ** 2
    if how == "loss":
        return values * jnp.where(step + 1 == at, jnp.nan, 1)
    # A finite loss with no finite gradient, in all of w or in the optimizer's state alone.
    if how == "gradient":
        return values + jnp.sqrt(jnp.where(step + 1 == at, 0, 1) + 0 * model.w[...].sum())
    return values + jnp.where(step + 1 == at, 1e30, 0) * model.b[...]


def broken(model, batch):
    raise ZeroDivisionError("the user's own")


def clipped_sgd(learning_rate, limit: float = 1.0):
    return optax.chain(optax.clip(limit), optax.sgd(learning_rate))


class Counting:
    def __init__(self, length: int = 100, fail_from: int = -1):
        self.length, self.fail_from = length, fail_from

    def __len__(self):
        return self.length

    def __getitem__(self, indices):
        seen.append(("read", indices.tolist()))
        if 0 <= self.fail_from <= indices.min() < self.length - 8:
            raise ConnectionError("the user's own")
        x = np.sin(indices[:, None] * np.arange(1, 5))
        return {"x": x, "y": x.sum(axis=1)}


def logger(record):
    seen.append(("logged", record))


class Corridor:
    """Walk right to reach the goal, in gymnax's interface. Time runs out after six steps."""

    class default_params:
        max_steps_in_episode = 6

    def action_space(self, params):
        return type("Discrete", (), {"n": 2})

    def reset(self, key, params):
        return jax.nn.one_hot(0, 4), {"place": 0, "time": 0}

    def step(self, key, state, action, params):
        place, time = jnp.clip(state["place"] + 2 * action - 1, 0, 3), state["time"] + 1
        terminated, truncated = place == 3, time >= 6
        on = ~(terminated | truncated)
        state = {"place": place * on, "time": time * on}
        info = {"final_observation": jax.nn.one_hot(place, 4)}
        return jax.nn.one_hot(place * on, 4), state, terminated * 1.0, terminated, truncated, info


def misdeclared(rngs, widths: tuple[int] = (4, 3), bias: bool = 0):
    """Its defaults do not fit its annotations."""
    return nnx.Linear(*widths, use_bias=bias, rngs=rngs)


def on_images(model, batch):
    return model(batch["image"]) ** 2


class Shrinking(Counting):
    """Late examples have too few features."""

    def __getitem__(self, indices):
        batch = super().__getitem__(indices)
        return batch | {"x": batch["x"][:, :3]} if 48 in indices and len(indices) == 8 else batch


def one_by_one(model, batch):
    outputs = jax.vmap(lambda x, ids: model(x[None], ids[None])[0])(batch["x"], batch["ids"])
    return (outputs**2).mean(axis=1)


class Negated(Annotated):
    def __call__(self, x):
        return -self.dense(x)


def scaled(model, batch, scale: float = 1.0):
    return scale * optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"])


def contrastive(model, batch):
    views = model(batch["x"]), model(batch["x"] + 0.1)
    matches = jnp.arange(len(batch["x"]))
    return optax.softmax_cross_entropy_with_integer_labels(views[0] @ views[1].T, matches).mean()


class Normed(nnx.Module):
    def __init__(self, rngs, settled: bool = False):
        self.dense = nnx.Linear(4, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(3, use_running_average=settled, rngs=rngs)

    def __call__(self, x, is_training=False):
        seen.append(("training", is_training))
        return self.norm(self.dense(x))


class OldFlags(linen.Module):
    deterministic: bool = True

    @linen.compact
    def __call__(self, x, is_training=False):
        seen.append(("training", is_training, not self.deterministic))
        return linen.BatchNorm(use_running_average=not is_training, name="norm")(
            linen.Dense(3, name="dense")(x)
        )


def timed(model, batch):
    return trainer.Loss(model(batch["x"]) ** 2, metrics={"late": batch["time"] - 100_000})


class Noisy(Line):
    def __init__(self, rngs):
        super().__init__()
        self.rngs = rngs.fork()

    def noise(self):
        return jax.random.uniform(self.rngs())


def noises(model, batch, targets, training):
    gap = jnp.abs(targets["a"].noise() - targets["b"].noise())
    return trainer.Loss(model(batch["x"]) ** 2, metrics={"gap": gap, "training": training * 1.0})


class Pair(nnx.Module):
    def __init__(self, rngs, normed: bool = False):
        def side(outputs):
            norm = [nnx.BatchNorm(outputs, rngs=rngs)] if normed else []
            return nnx.Sequential(nnx.Linear(4, outputs, rngs=rngs), *norm)

        self.critic, self.maker = side(1), side(4)


def judging(model, batch, margin: float = 1.0):
    fake = model.critic(model.maker(batch["x"]))[:, 0]
    return (model.critic(batch["x"])[:, 0] - margin) ** 2 + fake**2


def making(model, batch, key):
    values = (model.critic(model.maker(batch["x"]))[:, 0] - 1) ** 2
    return trainer.Loss(values, metrics={"noise": jax.random.uniform(key)})


class Queue:
    """Remembers the sum of the labels that it has seen, and hands it on with each batch."""

    def __init__(self, wrong: bool = False):
        self.wrong = wrong

    def init(self, key):
        return {"total": 0}

    def prepare(self, carry, batch, model):
        total = carry["total"] + batch["y"].sum() * (0.5 if self.wrong else 1)
        return {"total": total}, batch | {"total": jnp.full(len(batch["y"]), total)}

    def loss(self, model, batch, carry):
        metrics = {"total": batch["total"], "carried": carry["total"]}
        return trainer.Loss(scaled(model, batch), metrics=metrics)


def show(model, step, key, data, targets, peak: int = 10):
    model.output.bias[...] += 100  # This must not reach the run.
    seen.append(("hook", len(data.train), data.heldout[:3]["x"].shape, list(targets)))
    pictures = np.arange(4 * 6).reshape(4, 2, 3, 1) * step / 500
    return {
        "nearness": -abs(step - peak),
        "noise": jax.random.uniform(key),
        "grid": trainer.Image(pictures),
        "words": f"<b>step {step}</b>",
    }


def returning(model, value: str):
    return eval(value)


def wander(model, batch, key):
    """Under SGD, the weights take a random walk."""
    return (model.w[...] * jax.random.normal(key, model.w.shape)).sum() + 0 * model.b[...]


def size(model):
    return {"size": jnp.abs(model.w[...]).sum()}


def imitate(model, batch, targets):
    taught = targets["teacher"](batch["x"])
    return trainer.Loss((model(batch["x"]) - taught) ** 2, metrics={"taught": taught.mean(axis=1)})


class Tempered(nnx.Module):
    """Its own `bias` has the name with which its layer's ends."""

    def __init__(self, rngs, size: int = 3):
        self.layer = nnx.Linear(4, 3, rngs=rngs)
        self.bias = nnx.Param(jnp.zeros(size))
        self.temperature = nnx.Param(jnp.ones(()))

    def __call__(self, x):
        return (self.layer(x) + self.bias[...]) / self.temperature[...]
