from typing import Annotated, Any

from typer import Option

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.output import Result


def command(
    run: shared.Run,
    step: Annotated[
        int | None, Option(min=1, metavar="N", help="Default: where the trouble began.")
    ] = None,
) -> Any:
    """Replay one step, and say what went wrong in it."""
    from trainer.core.tools.commands.explain import explain_run

    return explain_run(run, step)


def show(result: Result) -> None:
    text.say(f"Step {result['step']:,}. {result['finding']}")
    if result["advice"]:
        text.say(result["advice"])
    checked = {True: ", as was recorded", False: ", which is not what was recorded", None: ""}
    text.say(
        f"\nThe replay's loss is {_size(result['loss'])}{checked[result['reproduced']]}. An "
        f"ordinary batch gave {_size(result['usual_loss'])} before any trouble."
    )
    examples = result["examples"][:5] if result["cause"] != "gradient" else []
    if examples:
        text.say("\nThe examples with the highest loss, each scored alone:")
    for example in examples:
        text.say(f"  {_size(example['loss']):>10}  {example['source']}")
        if shown := example.get("text"):
            text.say(f"{'':14}{shown[:200]!r}")
    text.say("")
    rows = [[p["name"], _size(p["grad_norm"]), _size(p["usual"])] for p in result["parameters"][:5]]
    text.table(["most unusual parameters", "gradient norm", "usual"], rows, right=1)


def _size(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}"
