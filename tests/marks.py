import pytest


def slow_among(cases, *slow):
    """The cases of a test, with those of these names left out of the default set."""
    names = [getattr(case, "__name__", case) for case in cases]
    assert all(name in names for name in slow)
    return [
        pytest.param(case, marks=pytest.mark.slow) if name in slow else case
        for case, name in zip(cases, names, strict=True)
    ]
