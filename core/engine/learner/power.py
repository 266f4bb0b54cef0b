"""Power averages, and making one of any width out of others (Karras et al., 2024).

An average's profile is the weight that it gives each step. One that ends at step `t` with exponent
`g` weighs step `s` by `s^g`. Its width is that profile's standard deviation, as a share of `t`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Profile(NamedTuple):
    step: int
    width: float


def exponent_of(width: float) -> float:
    """The `g` for which `width^2 = (g + 1) / ((g + 2)^2 (g + 3))`."""
    inverse = width**-2
    return max(float(np.roots([1, 7, 16 - inverse, 12 - inverse]).real.max()), 0.0)


def fit(have: Sequence[Profile], wanted: Profile) -> tuple[np.ndarray, float]:
    """The shares of `have` whose sum comes closest to `wanted`, and its relative error."""
    profiles = [*have, wanted]
    t = np.array([[p.step / wanted.step] for p in profiles])
    g = np.array([[exponent_of(p.width)] for p in profiles])
    overlap = (t / t.T) ** np.where(t < t.T, g.T, -g)
    inner = (g + 1) * (g.T + 1) * overlap / ((g + g.T + 1) * np.maximum(t, t.T))
    # Nearly equal profiles would get huge shares of either sign, which magnify float32's rounding.
    shares = np.linalg.lstsq(inner[:-1, :-1], inner[:-1, -1], rcond=1e-10)[0]
    shares /= shares.sum()
    residual = np.append(shares, -1)
    return shares, float(np.sqrt(max(residual @ inner @ residual, 0) / inner[-1, -1]))
