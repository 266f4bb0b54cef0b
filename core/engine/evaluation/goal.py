"""Which of a metric's values is best, and what to do when a small held-out set cannot tell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MOST_EXAMPLES = 1000  # The score of a larger set is taken as it is.
_GROUPS = 64  # Each checkpoint stores this many sums.
_LEAST_LOSS = 1e-7  # In float32, a smaller cross-entropy is rounding.


class Estimate(float):
    """A score that keeps its examples' values, summed in groups that never change.

    Attributes:
        parts: Each group's part of the values' weighted mean.
        shares: Each group's share of the weights.
    """

    parts: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(cls, value: float, sums: np.ndarray, weights: np.ndarray) -> "Estimate":
        estimate = cls(value)
        groups = np.arange(len(sums)) % _GROUPS
        total = weights.sum(dtype=float) or 1
        estimate.parts = np.bincount(groups, sums) / total
        estimate.shares = np.bincount(groups, weights) / total
        return estimate

    def minus(self, parts: Sequence[float]) -> tuple[float, float]:
        """The difference from an earlier evaluation's mean, and its standard error.

        It is paired, so the examples' own difficulty, which is most of a score's variance, cancels.
        """
        differences = self.parts - parts
        residuals = differences - differences.sum() * self.shares
        count = np.count_nonzero(self.shares)
        return differences.sum(), math.sqrt((residuals**2).sum() * count / max(count - 1, 1))


def smoothed(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weighted cross-entropies, as if half an example of the set had another label.

    A small set may hold none of the model's mistakes, and would then reward any confidence.
    """
    losses = np.divide(sums, weights, out=np.zeros(len(sums)), where=weights != 0)
    if_wrong = -np.log(-np.expm1(-np.maximum(losses, _LEAST_LOSS)))
    return sums + weights * (if_wrong - losses) * 0.5 / len(sums)


@dataclass(frozen=True)
class Goal:
    """A metric, whether its "min" or "max" is best, and the evaluations that may bring no gain."""

    metric: str
    mode: str = "min"
    patience: int | None = None

    def cost(self, value: float) -> float:
        """The best value has the lowest cost."""
        return value if self.mode == "min" else -value

    def prefers(self, later: Estimate, earlier: Sequence[float], first: float) -> bool | None:
        """Whether a later evaluation is the better bet. None unless its ideal cost is 0.

        A run that has removed little of the `first` evaluation's cost is mostly fitting noise, so
        the later one must win by 0.3 standard errors. A run that has removed nearly all is still
        finding signal, so the later one may lose by 0.7. docs/results.md has the evidence.
        """
        now, began = self.cost(later.parts.sum()), self.cost(first)
        if len(earlier) != len(later.parts) or now < 0 or began <= 0:
            return None
        difference, error = later.minus(earlier)
        return bool(self.cost(difference) < (0.7 - now / began) * error)
