"""Which examples a run and its ancestors have used, and for what."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

_no_hashes = partial(np.zeros, 0, np.uint64)


@dataclass(frozen=True, eq=False)
class Lineage:
    """Hashes of examples' contents, sorted, each as often as it occurs.

    Attributes:
        validated: Those that chose a checkpoint, where others are held out for the final score.
        is_complete: False if others may have been trained on too, as in a stream.
    """

    trained: np.ndarray = field(default_factory=_no_hashes)
    validated: np.ndarray = field(default_factory=_no_hashes)
    held_out: np.ndarray = field(default_factory=_no_hashes)
    is_complete: bool = True
