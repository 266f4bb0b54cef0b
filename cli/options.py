"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Recipe = Annotated[
    Path, Argument(metavar="RECIPE", help="A TOML file, or the name of a shipped recipe.")
]
Run = Annotated[Path, Argument(metavar="RUN", help="A run folder, or one checkpoint inside it.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]
Trust = Annotated[
    bool, Option("--trust", help="Agree to run code that a run folder names or holds.")
]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a key of the recipe. May be repeated."),
]
SetData = Annotated[
    list[str] | None,
    Option("--set", metavar="data.KEY=VALUE", help="For a file saved in another form."),
]
StopAt = Annotated[int | None, Option(min=0, metavar="STEP", help="Save and exit after this step.")]
Weights = Annotated[
    str | None,
    Option(metavar="NAME", help="model, a target or a safetensors file. Default: eval.weights."),
]
Step = Annotated[
    str | None,
    Option(
        metavar="S", help="A number, latest or best. Default: best, if the recipe has a metric."
    ),
]
BLEND = "Go only this share of the way from the start to the trained weights."
Blend = Annotated[float | None, Option(min=0, max=1, metavar="F", help=BLEND)]
Scope = Annotated[str | None, Option(metavar="PATH", help="Only the parameters under this path.")]
Exclude = Annotated[
    list[str] | None,
    Option(metavar="REGEX", help="Leave out the names that match. May be repeated."),
]
Coordinator = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="With several hosts: where process 0 listens, or auto."),
]
Processes = Annotated[int | None, Option(min=1, metavar="N", help="With several hosts: how many.")]
ProcessId = Annotated[
    int | None, Option(min=0, metavar="I", help="With several hosts: this one, from 0.")
]
SOURCE = "A run, a checkpoint or a safetensors file. RUN:NAME picks a target."
SourceWeights = Annotated[
    str | None, Option(metavar="NAME", help="The target to take from each run. Default: model.")
]
