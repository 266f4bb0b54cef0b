"""This process's place among several: from the command line, SLURM, MPI or Kubernetes."""

import importlib.util
import os
import re
from dataclasses import dataclass
from pathlib import Path

from trainer.config.errors import InputError

AUTO = "auto"


@dataclass(frozen=True)
class Membership:
    """What the command line says. It may leave to the launcher what that knows."""

    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None

    def __post_init__(self) -> None:
        if self.coordinator not in (None, AUTO):
            host, _, port = str(self.coordinator).rpartition(":")
            if not (host and port.isdecimal() and 0 < int(port) < 65536):
                raise InputError(f"--coordinator {self.coordinator}: expected HOST:PORT or auto.")
        if self.processes and not 0 <= (self.process_id or 0) < self.processes:
            raise InputError(
                f"--process-id {self.process_id}: must be from 0 to one less than "
                f"--processes {self.processes}."
            )


@dataclass(frozen=True)
class Place:
    """The arguments of `jax.distributed.initialize`. What is None, its `method` finds out."""

    method: str | None
    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None
    local_devices: list[int] | None = None


def find_place(given: Membership) -> Place | None:
    """None for a process that trains alone."""
    environment = os.environ
    address = given.coordinator
    if given.processes == 1:
        return None
    if address == AUTO:
        return Place(None, None, given.processes, given.process_id)
    if address and given.processes and given.process_id is not None:
        return Place("deactivate", address, given.processes, given.process_id)
    if given.processes is None and given.process_id is None:
        # MPI comes first, as inside a SLURM job it starts its own daemons with srun.
        if "OMPI_COMM_WORLD_SIZE" in environment:
            return _open_mpi(address or environment.get("JAX_COORDINATOR_ADDRESS"))
        if "SLURM_STEP_NODELIST" in environment:
            return _slurm(address)
        if "KUBERNETES_SERVICE_HOST" in environment and "JOB_COMPLETION_INDEX" in environment:
            return _kubernetes(address)
        if address is None:
            return None
    raise InputError("--coordinator, --processes and --process-id must be given together.")


def _open_mpi(address: str | None) -> Place | None:
    size, rank, local_size, local_rank = (
        int(os.environ.get(f"OMPI_COMM_WORLD_{name}", 0))
        for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")
    )
    if size == 1:
        return None
    if not (address or "OMPI_MCA_orte_hnp_uri" in os.environ):
        raise InputError(
            f"mpirun started {size} processes, but Open MPI 5 does not tell them where the first "
            "one is. Add --coordinator HOST:PORT, with the host of rank 0 and a free port."
        )
    method = "deactivate" if address else "ompi"
    return Place(method, address, size, rank, _own_gpus(local_rank, local_size))


def _slurm(address: str | None) -> Place | None:
    environment = os.environ
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", environment.get("SLURM_NTASKS", 1)))
    if tasks == 1:
        return None
    # Such as "2(x3),1", for three nodes with two tasks and a fourth with one.
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    by_node = [int(count) for count, times in counts for _ in range(int(times or 1))]
    is_bound = "SLURM_GPUS_PER_TASK" in environment or _gpus() < int(
        environment.get("SLURM_GPUS_ON_NODE", 0)
    )
    sharing = 1 if is_bound else by_node[int(environment.get("SLURM_NODEID", 0))]
    devices = _own_gpus(int(environment.get("SLURM_LOCALID", 0)), sharing)
    return Place("slurm", address, tasks, None, devices)


def _kubernetes(address: str | None) -> Place:
    if not importlib.util.find_spec("kubernetes"):
        raise InputError(
            "This is one pod of an indexed Kubernetes job. To train one run on all of them, run: "
            'pip install "jax[k8s]". For each to train a run of its own, add --processes 1.'
        )
    return Place(None, address)  # JAX has no name for this method, and tries each in turn.


def _own_gpus(rank: int, sharing: int) -> list[int] | None:
    """An equal share of the visible GPUs. JAX alone would take the one numbered `rank`."""
    if not (count := _gpus()) or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    if count < sharing or sharing <= 1:  # The launcher shows each process only its own.
        return list(range(count))
    each = count // sharing
    return list(range(rank * each, (rank + 1) * each))


def _gpus() -> int:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", os.environ.get("ROCR_VISIBLE_DEVICES"))
    if listed is None:
        return len(list(Path("/dev").glob("nvidia[0-9]*")))
    return len([name for name in listed.split(",") if name not in ("", "-1", "NoDevFiles")])


def has_gpu() -> bool:
    return _gpus() > 0 and any(Path("/dev").glob("nvidia[0-9]*"))
