"""Metrics of a whole held-out set, computed on the host in float64."""

import numpy as np


def auc(scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> float:
    """The chance that a positive example outscores a negative one, with ties counting half."""
    _, ranks = np.unique(scores, return_inverse=True)
    positives = np.bincount(ranks, weights * positive)
    negatives = np.bincount(ranks, weights * ~positive)
    pairs = positives.sum() * negatives.sum()
    beaten = np.cumsum(negatives) - negatives / 2
    return float(positives @ beaten / pairs) if pairs else float("nan")


def clopper_pearson(successes: int, trials: int, level: float = 0.95) -> list[float]:
    """The exact interval for a proportion, from the inverse of the incomplete beta function."""
    from scipy.special import betaincinv  # scipy.stats would add a second to every run.

    tail = (1 - level) / 2
    failures = trials - successes
    return [
        float(betaincinv(successes, failures + 1, tail)) if successes else 0.0,
        float(betaincinv(successes + 1, failures, 1 - tail)) if failures else 1.0,
    ]


def average(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.average(values, weights=weights)) if weights.any() else float("nan")


def mean_interval(values: np.ndarray, weights: np.ndarray) -> list[float]:
    """The 95% interval for a weighted mean, by the normal approximation."""
    mean = average(values, weights)
    error = np.sqrt(((weights * (values - mean)) ** 2).sum()) / (weights.sum() or np.nan)
    return [float(mean + side * error) for side in (-1.96, 1.96)]
