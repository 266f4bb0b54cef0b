"""Write docs/reference/commands.md from the commands' own help.

python scripts/reference.py
"""

import html
from collections import Counter
from pathlib import Path
from typing import Any

import typer.main

from trainer.cli.app import app

PAGE = Path(__file__).parents[1] / "docs/reference/commands.md"
OPENING = """\
# Commands

<!-- scripts/reference.py writes this page. -->

`RECIPE` is a TOML file or the name of a shipped recipe. `RUN` is a run folder, its address in a
bucket, or one checkpoint inside it. [Output](output.md) has the exit statuses and the JSON.

Several commands share these options:
"""


def line_of(option: Any) -> str:
    name = " ".join(filter(None, [option.opts[0], option.metavar]))
    has_default = option.default is not None and not option.is_flag
    default = f" Default: {option.default}." if has_default else ""
    return f"- `{name}`: {html.escape(option.help, quote=False)}{default}"


def page() -> str:
    commands = typer.main.get_command(app).commands
    options = {
        name: [each for each in command.params if each.param_type_name == "option"]
        for name, command in commands.items()
    }
    uses = Counter(line_of(option) for each in options.values() for option in each)
    shared = [line for line, count in uses.items() if count > 2]
    parts = [OPENING + "\n" + "\n".join(shared)]
    for name, command in commands.items():
        arguments = [each.metavar for each in command.params if each not in options[name]]
        common = [f"`{each.opts[0]}`" for each in options[name] if line_of(each) in shared]
        own = [line_of(each) for each in options[name] if line_of(each) not in shared]
        parts.append(f"## `{' '.join(['trainer', name, *arguments])}`")
        parts.append(f"{command.help} It takes {', '.join(common)}{', and:' if own else '.'}")
        if own:
            parts.append("\n".join(own))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
