from typing import Any

from trainer.cli import text
from trainer.cli.output import Result
from trainer.config.errors import listing
from trainer.core.engine.host.notices import size_text

_NOT_BUILT = "JAX; for the quicker native ones, install g++ and then trainer again"


def command() -> Any:
    """Check that this machine's compiler and devices compute correctly."""
    from trainer.core.tools.commands.doctor import examine

    return examine()


def failed(result: Result) -> bool:
    return not result["ok"]


def show(result: Result) -> None:
    devices = [
        f"{d['kind']} ({size_text(d['memory']) if d['memory'] else 'memory unknown'})"
        for d in result["devices"]
    ]
    rates = ", ".join(f"{rate:,.0f} GFLOP/s in {dtype}" for dtype, rate in result["gflops"].items())
    native = result["native_kernels"]
    text.pairs(
        [
            ("versions", text.versions(result)),
            ("devices", listing(devices)),
            ("cores", result["cores"]),
            ("CPU kernels", f"native, with {native}" if native else _NOT_BUILT),
            ("matrix product", rates),
            ("float32 products keep", f"{result['float32_product_bits']} of 24 bits"),
        ]
    )
    failed = [check for check in result["checks"] if not check["ok"]]
    for check in failed:
        text.say(f"FAILED {check['name']}: {check['detail']}")
    text.say(f"{len(result['checks']) - len(failed)} of {len(result['checks'])} checks passed.")
