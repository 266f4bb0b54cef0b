"""From [[losses]] to Objectives: sharing the parameters and the optimizer's groups among them."""

from dataclasses import replace

from trainer.config import schema
from trainer.config.errors import Problems, listing
from trainer.core.engine.learner.optimizer import Optimizer
from trainer.core.engine.learner.step import Objective
from trainer.core.engine.parameters.names import Parameter, select
from trainer.core.engine.parameters.network import Network
from trainer.core.engine.sparse.optimizer import optimizer_of


def build_objectives(
    losses: list[schema.Loss] | None, network: Network, optimizer: Optimizer
) -> tuple[Objective, ...]:
    if not losses:
        return (Objective("", optimizer, tuple(network.changing)),)
    problems = Problems()
    trained = set(optimizer.names)
    shares = {}
    for index, loss in enumerate(losses):
        shares[loss.name] = select(network.parameters, loss.train, f"losses.{index}.train")
        if not shares[loss.name] & trained:
            problems.add(f"losses.{index}.train", "all that it matches is frozen.")
    owners = {
        p.name: [name for name in shares if p.name in shares[name]] for p in network.parameters
    }
    if orphans := [name for name in sorted(trained) if not owners[name]]:
        problems.add(
            "losses",
            f"no loss trains {listing(orphans)}. Match each in a train or in params.freeze.",
        )
    if shared := [f"{n} ({' and '.join(owners[n])})" for n in sorted(trained) if owners[n][1:]]:
        problems.add("losses", f"only one loss may train each of {listing(shared)}.")
    problems.raise_any()

    def changers(buffer: Parameter) -> list[str]:
        """The losses that match it, else those that train its layer, else all."""
        layer = [
            p
            for p in network.parameters
            if p.name in trained and p.within(buffer.name.rpartition("/")[0])
        ]
        return owners[buffer.name] or [owners[p.name][0] for p in layer] or list(shares)

    buffers = {p.name: changers(p) for p in network.parameters if p.name in network.changing}
    objectives = []
    for loss in losses:
        groups = {
            f"{loss.name}/{label}": replace(group, names=names)
            for label, group in optimizer.groups.items()
            if (names := tuple(name for name in group.names if name in shares[loss.name]))
        }
        own = tuple(name for name in buffers if loss.name in buffers[name])
        objectives.append(
            Objective(f"{loss.name}/", optimizer_of(groups, optimizer.clip_norm), own, loss.every)
        )
    return tuple(objectives)
