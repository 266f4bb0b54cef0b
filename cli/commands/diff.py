from typing import Annotated, Any

from typer import Argument

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.output import Result
from trainer.cli.text import number


def command(
    a: Annotated[str, Argument(metavar="A", help=shared.SOURCE)],
    b: Annotated[str, Argument(metavar="B", help="The same.")],
    scope: shared.Scope = None,
    exclude: shared.Exclude = None,
    weights: shared.SourceWeights = None,
) -> Any:
    """Measure how far two sets of weights are apart."""
    from trainer.core.tools.commands.diff import diff

    return diff(a, b, scope, exclude or (), weights)


def show(result: Result) -> None:
    def cells(name: str, part: Result) -> list[str]:
        cosine = "-" if part["cosine"] is None else f"{part['cosine']:.7f}"
        return [name, number(part["l1"]), number(part["l2"]), cosine, number(part["max"])]

    rows = [cells(part["name"], part) for part in result["parameters"]]
    text.table(
        ["parameter", "L1", "L2", "cosine", "largest change"],
        [*rows, cells("in all", result)],
        right=1,
    )
