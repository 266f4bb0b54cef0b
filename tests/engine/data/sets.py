"""Data sets as people bring them."""

import itertools

import numpy as np


def example(number):
    x = np.random.default_rng(number).normal(size=4) + 2 * np.eye(4)[number % 3]
    return x, number % 3


class Pairs:
    def __init__(self, count=100, broken=None, first=0):
        self.count, self.broken, self.first = count, broken, first

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        assert type(index) is int
        if index == self.broken:
            raise KeyError("gone")
        return example(self.first + index)


class Rows(Pairs):
    def __getitem__(self, index):
        x, y = example(index)
        return {"features": x.tolist(), "label": y, "id": f"row {index}"}


def generated(count=None, broken=None):
    for number in itertools.islice(itertools.count(), count):
        yield (np.zeros(5), 0) if number == broken else example(number)


def sharded(shard, shards):
    return map(example, itertools.count(shard, shards))


def mapped(count):
    import grain

    return grain.MapDataset.range(count).map(example)


def iterated(count):
    import grain

    return mapped(count).to_iter_dataset(grain.ReadOptions(0, 0))
