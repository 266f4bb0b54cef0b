"""Measure the real `trainer run` beside its peers, and print a Markdown table. Linux only.

    python scripts/benchmark.py [WORK]...

The peers are installed into .venv-peers on first use. Run it on an idle machine.
"""

import argparse
import compileall
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import TRAINER, Bench
from benchmarks.works import WORKS

import trainer

# rejax does not run on later releases of gymnax, and ml_dtypes 0.7.0 can be slow to import.
# Each release of FBGEMM is built for one of torch.
PEERS = [
    "torch==2.13.0",
    "fbgemm-gpu-cpu==1.8.0",
    "keras",
    "lightning",
    "peft",
    "accelerate",
    "pillow",
    "rejax",
    "gymnax==0.0.9",
    "orbax-checkpoint",
    "ml-dtypes!=0.7.0",
]


def install_peers(machine: dict) -> str:
    folder = Path(__file__).resolve().parents[1] / ".venv-peers"
    if not (folder / "installed").exists():
        extra = "[cuda13]" if machine["devices"][0]["platform"] == "gpu" else ""
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        jax = f"jax{extra}=={machine['versions']['jax']}"
        subprocess.run([folder / "bin/pip", "install", "-q", jax, *PEERS], check=True)
        (folder / "installed").touch()
    return str(folder / "bin/python")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"of: {', '.join(WORKS)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", metavar="PYTHON", help="a Python that already has the peers")
    options = parser.parse_args()
    if unknown := set(options.works) - set(WORKS):
        parser.error(f"no such work: {', '.join(unknown)}")
    for package in ("cli", "config", "core"):  # As an installation does, and as the peers have it.
        compileall.compile_dir(Path(trainer.__file__).parent / package, quiet=1)
    machine = json.loads(subprocess.check_output([*TRAINER, "doctor", "--json"]))
    cpu = next(
        (line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line),
        "",
    )
    print(f"{cpu.partition(': ')[2]}, {machine['cores']} cores; {machine['devices']}")
    print(f"{machine['versions']}\nMatrix product, GFLOP/s: {machine['gflops']}\n")
    print("| Work | Against | trainer | The other | Unit | Ratio |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.peers or install_peers(machine), options.repeats)
        for name in options.works or WORKS:
            for work, other, ours, theirs, unit in WORKS[name](bench, machine):
                figures = " | ".join(
                    f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in (ours, theirs)
                )
                print(
                    f"| {work} | {other} | {figures} | {unit} | {ours / theirs:.2f} |", flush=True
                )


if __name__ == "__main__":
    main()
