import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from trainer.cli import options as shared
from trainer.cli import text
from trainer.cli.output import Result
from trainer.config.errors import InputError, RunError, listing, printable
from trainer.config.overrides import parse_overrides


def command(
    run: shared.Run,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="The text to continue.")] = None,
    tokens: Annotated[int, Option(min=0, help="The most tokens to add.")] = 200,
    temperature: Annotated[float, Option(min=0, help="0 always takes the likeliest token.")] = 1.0,
    top_k: Annotated[int | None, Option(min=1, help="Draw from this many likeliest.")] = None,
    top_p: Annotated[
        float | None, Option(min=0, max=1, help="Draw from the likeliest that add up to this.")
    ] = None,
    chat: Annotated[
        bool, Option("--chat", help="Use the chat template. With no prompt, talk to it.")
    ] = False,
    system: Annotated[
        str | None, Option(metavar="TEXT", help="A system message for --chat.")
    ] = None,
    seed: Annotated[
        int, Option(min=0, max=2**32 - 1, help="The same seed gives the same text.")
    ] = 0,
    weights: shared.Weights = None,
    step: shared.Step = None,
    blend: shared.Blend = None,
    hook: Annotated[
        int | None, Option(min=0, metavar="N", help="Run this one of [[eval.hooks]], from 0.")
    ] = None,
    set: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="An argument of that hook.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FOLDER", help="Where that hook's results go.")
    ] = None,
) -> Any:
    """Generate text from a language model, or run one of a run's hooks."""
    from trainer.core.engine.protocols.text import SamplingParams
    from trainer.core.engine.storage.stored import StoredRun
    from trainer.core.tools.commands.sample import Question, converse, sample_hook, sample_text

    stored = StoredRun.open(run, blend=blend)
    if hook is not None and out is not None:
        return sample_hook(stored, hook, parse_overrides(set), seed, weights, step, out)
    if hook is not None or out or set:
        raise InputError("--hook and --out go together, and --set goes with them.")
    how = SamplingParams(tokens, temperature, top_k, top_p, seed)
    if chat and prompt is None:
        return converse(stored, system, _questions(), how, weights, step, _stream)
    return sample_text(stored, Question(prompt or "", chat, system), how, weights, step, _stream)


def _questions() -> Iterator[str]:
    """The lines of standard input that say something."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        import readline  # noqa: F401  It lets `input` edit a line.

        text.tell("Type a message, and Enter. Ctrl-D ends the conversation.")
    with suppress(EOFError):
        while True:
            if line := input("> " if is_typed else "").strip():
                yield line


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
    if "files" in result:
        text.say(
            f"Wrote {listing(result['files'])} to {result['out']}, from step {result['step']:,}."
        )
        text.pairs((name, f"{value:.4g}") for name, value in result["numbers"].items())
    elif "text" in result:
        text.say("")
