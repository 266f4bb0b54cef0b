"""Made-up clicks, as a data source of one's own that needs no download."""

import numpy as np


class Clicks:
    """Users and items with hidden tastes; a click is likelier where the two agree.

    Popularity has a long tail, as in real logs, so most rows of the tables are seldom touched.
    """

    outputs = 2

    def __init__(self, examples: int = 500_000, users: int = 100_000, items: int = 20_000) -> None:
        random = np.random.RandomState(0)
        self.vocabularies = {"user": users, "item": items}
        ids = [(random.zipf(1.2, examples) - 1) % size for size in (users, items)]
        user, item = (random.randn(size, 5)[i] for size, i in zip((users, items), ids, strict=True))
        score = (user[:, 1:] * item[:, 1:]).sum(axis=1) + user[:, 0] + item[:, 0]
        self.ids = np.stack(ids, axis=1).astype(np.int32)
        self.clicked = (score > random.logistic(size=examples)).astype(np.int32)

    def __len__(self) -> int:
        return len(self.clicked)

    def __getitem__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return {"ids": self.ids[indices], "y": self.clicked[indices]}
