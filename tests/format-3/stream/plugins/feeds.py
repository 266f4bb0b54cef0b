"""The stream and the logger of these run folders."""

import numpy as np


def examples():
    for number in [0, *range(40)]:
        yield {"x": np.float32([number / 40, number % 3]), "y": number % 2}


def log(record, api_key: str):
    pass
