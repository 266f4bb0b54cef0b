from typing import Annotated, Any

from typer import Option

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.output import Result


def command(
    run: shared.Run,
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue.")] = "",
    tokens: Annotated[int, Option(min=0, help="How many tokens to add.")] = 200,
    temperature: Annotated[float, Option(min=0, help="0 always takes the likeliest token.")] = 1.0,
    top_k: Annotated[int | None, Option(min=1, help="Draw from this many likeliest.")] = None,
    seed: Annotated[
        int, Option(min=0, max=2**32 - 1, help="The same seed gives the same text.")
    ] = 0,
    weights: shared.Weights = None,
    step: shared.Step = None,
) -> Any:
    """Generate text from a language model."""
    from trainer.core.commands.sample import sample_text

    return sample_text(run, prompt, tokens, temperature, top_k, seed, weights, step)


def show(result: Result) -> None:
    text.say(result["text"])
