import sys
from typing import Annotated, Any

from typer import Exit, Option

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.output import Result
from trainer.config.errors import RunError, printable


def command(
    run: shared.Run,
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue.")] = "",
    tokens: Annotated[int, Option(min=0, help="The most tokens to add.")] = 200,
    temperature: Annotated[float, Option(min=0, help="0 always takes the likeliest token.")] = 1.0,
    top_k: Annotated[int | None, Option(min=1, help="Draw from this many likeliest.")] = None,
    top_p: Annotated[
        float | None, Option(min=0, max=1, help="Draw from the likeliest that add up to this.")
    ] = None,
    chat: Annotated[
        bool, Option("--chat", help="Ask the prompt through the chat template.")
    ] = False,
    system: Annotated[
        str | None, Option(metavar="TEXT", help="A system message for --chat.")
    ] = None,
    seed: Annotated[
        int, Option(min=0, max=2**32 - 1, help="The same seed gives the same text.")
    ] = 0,
    weights: shared.Weights = None,
    step: shared.Step = None,
) -> Any:
    """Generate text from a language model."""
    from trainer.core.commands.sample import Request, sample_text

    asked = Request(prompt, tokens, temperature, top_k, top_p, seed, chat, system)
    return sample_text(run, asked, weights, step, _stream)


def _stream(words: str) -> None:
    if sys.stdout is sys.stderr:  # As it is under --json.
        return
    try:
        print(printable(words), end="", flush=True)
    except BrokenPipeError:
        raise Exit from None
    except OSError as error:
        raise RunError(f"Could not write to standard output: {error}.") from None


def show(result: Result) -> None:
    text.say("")
