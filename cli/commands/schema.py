from pathlib import Path
from typing import Annotated, Any

from typer import Option

from trainer.cli import text
from trainer.cli.output import Result


def command(
    out: Annotated[Path, Option(help="The file to write.")] = Path("recipe.schema.json"),
) -> Any:
    """Write a JSON Schema of the recipe, for editors."""
    from trainer.core.tools.commands.schema import write_schema

    return write_schema(out)


def show(result: Result) -> None:
    text.say(f"Wrote {result['out']}. Begin a recipe with this line:\n#:schema {result['out']}")
