"""Each command's result for people to read. A view is given exactly what --json would print."""

import shlex
import signal
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainer.cli.output import printable
from trainer.cli.progress import number
from trainer.config.errors import listing
from trainer.config.recipe import recipe_text
from trainer.core.notices import size_text

Result = dict[str, Any]


def outcome(result: Result) -> None:
    folder, step = shlex.quote(result["dir"]), f"step {result['step']:,}"
    cause = signal.Signals(result["signal"]).name if result["signal"] else "run.max_time"
    headline = {
        "finished": f"Finished at {step}.",
        "early_stopped": f"Stopped early at {step}: the metric was no longer improving.",
        "stopped": f"Stopped and saved at {step} of {result['steps']:,}.",
    }.get(
        result["status"],
        f"Stopped by {cause} at {step} of {result['steps']:,}; every step is saved.",
    )
    _say(headline)
    metrics, is_over = result["metrics"], result["status"] in ("finished", "early_stopped")
    if metrics and not is_over:
        _say("As last logged:")
    _pairs(
        (k, number(v))
        for k, v in metrics.items()
        if k.startswith("eval/") or k in ("train/loss", "train/skipped")
    )
    if best := result["best"]:
        _say(f"Best {best['metric']}: {number(best['value'])} at step {best['step']:,}.")
    if not is_over:
        _say(f"Next: trainer resume {folder}")
    elif "train/tokens_per_second" in metrics:
        _say(f"Next: trainer sample {folder} --prompt TEXT")
    elif "eval/loss" in metrics:
        _say(f"Next: trainer eval {folder}")
    else:
        _say(f"Next: trainer export {folder} --out model.safetensors")


def dry_run(result: Result) -> None:
    _say(recipe_text(result["recipe"]))
    rows = [[p["name"], _shape(p["shape"]), p["dtype"], p["group"]] for p in result["parameters"]]
    _table(["parameter", "shape", "dtype", "group"], rows)
    _say(f"\n{result['total']:,} parameters, {result['steps']:,} steps, on {result['devices']}.")
    _say("Estimated memory on each device:")
    names = {"step": "gradients and activations"}
    _pairs(
        (names.get(part, part), size_text(size)) for part, size in result["memory"].items() if size
    )


def count(result: Result) -> None:
    rows = list(_tree([(p["name"].split("/"), p) for p in result["parameters"]]))
    if rows:
        _table(["parameter", "shape", "count", "bytes"], rows, right=2)
    left_out = {f"Excluded by '{pattern}'": part for pattern, part in result["excluded"].items()}
    for reason, part in (
        left_out | ({"Frozen": result["frozen"]} if result["frozen"]["names"] else {})
    ).items():
        _say(
            f"{reason}: {part['count']:,}"
            + (f" in {listing(part['names'], 6)}" if part["names"] else "")
        )
    _say(f"Total: {result['total']:,} trainable parameters ({size_text(result['bytes'])})")


def inspect(result: Result) -> None:
    pairs = [
        ("run", result["dir"]),
        ("checkpoints", listing(result["checkpoints"], 30) or "none yet"),
    ]
    if result["step"] is not None:
        best = result["best_step"]
        pairs += [
            ("step", f"{result['step']:,} of {result['steps']:,}"),
            ("best", "-" if best is None else f"{number(result['best_value'])} at step {best:,}"),
            ("size", f"{size_text(result['bytes'])}, format {result['format']}"),
            ("written by", f"{result['devices']} x {result['device_kind']}, {_versions(result)}"),
            ("digest", result["digest"]),
        ]
    _pairs(pairs + ([("failed", result["diverged"])] if result["diverged"] else []))
    for step, fault in result.get("damaged", {}).items():
        _say(f"Step {step} is damaged: {fault}.")
    if result.get("damaged") == {}:
        _say("Every checkpoint is sound.")


def evaluation(result: Result) -> None:
    _say(f"Step {result['step']:,}, weights {result['weights']}:")
    shown = {
        k: number(v) for k, v in result.items() if k not in ("step", "weights", "accuracy_interval")
    }
    if interval := result.get("accuracy_interval"):
        shown["accuracy"] += "  (95% interval {:.4f} to {:.4f})".format(*interval)
    _pairs(shown.items())


def prediction(result: Result) -> None:
    _say(f"Wrote {result['rows']:,} predictions from step {result['step']:,} to {result['out']}")


def export(result: Result) -> None:
    _say(
        f"Wrote {result['arrays']} arrays ({result['weights']}, step {result['step']:,}) to "
        f"{result['out']}"
    )


def draft(result: Result) -> None:
    _say(f"Wrote {result['out']}: {result['task']} on {result['rows']:,} rows.")
    _pairs((kind, listing(names)) for kind, names in result["columns"].items())
    _say(f"Next: trainer run {shlex.quote(result['out'])}")


def sample(result: Result) -> None:
    _say(result["text"])


def comparison(result: Result) -> None:
    from trainer.core.commands.compare import table_of

    _table(*table_of(result))
    _say(f"Best: {listing(result['rows'][0]['runs'], 3)}")


def sweep(result: Result) -> None:
    if result.get("signal"):
        _say("Stopped and saved. The same command continues the sweep.")
    else:
        comparison(result)
        _say(f"Next: trainer report {shlex.quote(result['dir'])} --out report.html")


def report(result: Result) -> None:
    _say(f"Wrote {result['out']}")


def diff(result: Result) -> None:
    def cells(name: str, part: Result) -> list[str]:
        cosine = "-" if part["cosine"] is None else f"{part['cosine']:.7f}"
        return [name, number(part["l1"]), number(part["l2"]), cosine, number(part["max"])]

    rows = [cells(part["name"], part) for part in result["parameters"]]
    _table(
        ["parameter", "L1", "L2", "cosine", "largest change"],
        [*rows, cells("in all", result)],
        right=1,
    )


def average(result: Result) -> None:
    _say(f"Wrote the average of {len(result['sources'])} to {result['out']}")


def doctor(result: Result) -> None:
    devices = [
        f"{d['kind']} ({size_text(d['memory']) if d['memory'] else 'memory unknown'})"
        for d in result["devices"]
    ]
    rates = ", ".join(f"{rate:,.0f} GFLOP/s in {dtype}" for dtype, rate in result["gflops"].items())
    _pairs(
        [
            ("versions", _versions(result)),
            ("devices", listing(devices)),
            ("cores", result["cores"]),
            ("matrix product", rates),
        ]
    )
    failed = [check for check in result["checks"] if not check["ok"]]
    for check in failed:
        _say(f"FAILED {check['name']}: {check['detail']}")
    _say(f"{len(result['checks']) - len(failed)} of {len(result['checks'])} checks passed.")


def _tree(
    entries: list[tuple[list[str], Result]], indent: str | None = None
) -> Iterable[list[str]]:
    """Rows for parameters nested by path, with a subtotal for each folder of them."""
    branches: dict[str, list[tuple[list[str], Result]]] = {}
    for path, parameter in entries:
        branches.setdefault(path[0], []).append((path[1:], parameter))
    names = sorted(branches, key=lambda name: (int(name) if name.isdecimal() else -1, name))
    for name in names:
        below, last = branches[name], name == names[-1]
        label = name if indent is None else f"{indent}{'└─' if last else '├─'} {name}"
        sums = [
            f"{sum(p['count'] for _, p in below):,}",
            size_text(sum(p["bytes"] for _, p in below)),
        ]
        path, parameter = below[0]
        if path:
            yield [label, "", *sums]
            yield from _tree(below, "" if indent is None else indent + ("   " if last else "│  "))
        else:
            tied = f" (also {listing(parameter['tied'])})" if parameter["tied"] else ""
            yield [label + tied, _shape(parameter["shape"]), *sums]


def _shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape)) or "scalar"


def _versions(result: Result) -> str:
    return ", ".join(f"{name} {version}" for name, version in result["versions"].items())


def _say(text: str) -> None:
    print(printable(text))


def _pairs(pairs: Iterable[tuple[str, Any]]) -> None:
    pairs = list(pairs)
    for name, value in pairs:
        _say(f"  {name:<{max(len(name) for name, _ in pairs)}}  {value}")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], right: int | None = None) -> None:
    """Columns from number `right` on are aligned right. Cells are Text, so nothing is markup."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        justify: Any = "right" if right is not None and index >= right else "left"
        table.add_column(Text(printable(name)), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)
