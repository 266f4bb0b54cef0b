import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.output import Result
from trainer.config.errors import listing
from trainer.config.overrides import parse_overrides
from trainer.core.built_in import built_in


def command(
    data: Annotated[
        str,
        Argument(
            metavar="DATA",
            help="A folder of images, or a file or glob of a table, conversations or text.",
        ),
    ],
    label: Annotated[
        str | None,
        Option(metavar="COLUMN", help="A table's column to predict, or the field of tags."),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="RECIPE", help="The TOML file to write. Default: <data name>.toml."),
    ] = None,
    set: shared.Set = None,
) -> Any:
    """Draft a recipe for a table, images, conversations or text."""
    out = out or Path(f"{Path(data).name.partition('.')[0].strip('*?') or 'recipe'}.toml")
    if drafted := built_in("draft", "records")(data, label, out, parse_overrides(set)):
        return drafted
    if label is not None:
        return built_in("draft", "table")(data, label, out, parse_overrides(set))
    kind = "images" if Path(data).is_dir() else "chat"
    return built_in("draft", kind)(data, out, parse_overrides(set))


def show(result: Result) -> None:
    text.say(f"Wrote {result['out']}: {result['task']} on {result['rows']:,} rows.")
    text.pairs((kind, listing(names)) for kind, names in result["columns"].items())
    text.say(f"Next: trainer run {shlex.quote(result['out'])}")
