"""A reward that can be checked: are the digits in order?"""


def in_order(prompts: list[str], completions: list[str], answer: list[str]) -> list[float]:
    """The share of the places that hold the right digit. `answer` is a field of the data."""
    pairs = zip(completions, answer, strict=True)
    return [sum(map(str.__eq__, given, right)) / len(right) for given, right in pairs]
