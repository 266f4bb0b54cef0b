"""Which of a metric's values is best."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Goal:
    """A metric, whether its "min" or "max" is best, and the evaluations that may bring no gain."""

    metric: str
    mode: str = "min"
    patience: int | None = None

    def cost(self, value: float) -> float:
        """The best value has the lowest cost."""
        return value if self.mode == "min" else -value
