"""Statistics of whole sets, computed on the host in float64."""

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
    from scipy.special import betaincinv

    tail, failures = (1 - level) / 2, trials - successes
    return [
        float(betaincinv(successes, failures + 1, tail)) if successes else 0.0,
        float(betaincinv(successes + 1, failures, 1 - tail)) if failures else 1.0,
    ]


def mean_interval(values: list[float], level: float = 0.95) -> list[float] | None:
    """Student's interval for the mean; None for a single value."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    half = stdtrit(len(values) - 1, (1 + level) / 2) * np.std(values, ddof=1) / len(values) ** 0.5
    return [float(np.mean(values) - half), float(np.mean(values) + half)]


def welch(a: list[float], b: list[float]) -> float | None:
    """The two-sided p-value that two samples have one mean; None where the test says nothing."""
    from scipy.stats import ttest_ind_from_stats

    if min(len(a), len(b)) < 2 or len({*a, *b}) == 1:
        return None
    summaries = [number for x in (a, b) for number in (np.mean(x), np.std(x, ddof=1), len(x))]
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(ttest_ind_from_stats(*summaries, equal_var=False).pvalue)
