"""This process's place among several: from the command line, SLURM, MPI or Kubernetes."""

import importlib.util
import os
import re
from dataclasses import dataclass

from trainer.config.errors import InputError, install_line
from trainer.core.engine.devices import cards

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
    size, rank = (int(os.environ.get(f"OMPI_COMM_WORLD_{name}", 0)) for name in ("SIZE", "RANK"))
    if size == 1:
        return None
    if not (address or "OMPI_MCA_orte_hnp_uri" in os.environ):
        raise InputError(
            f"mpirun started {size} processes, but Open MPI 5 does not tell them where the first "
            "one is. Add --coordinator HOST:PORT, with the host of rank 0 and a free port."
        )
    method = "deactivate" if address else "ompi"
    return Place(method, address, size, rank, own_gpus(*place_on_host()))


def _slurm(address: str | None) -> Place | None:
    environment = os.environ
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", environment.get("SLURM_NTASKS", 1)))
    if tasks == 1:
        return None
    return Place("slurm", address, tasks, None, own_gpus(*place_on_host()))


def _kubernetes(address: str | None) -> Place:
    if not importlib.util.find_spec("kubernetes"):
        raise InputError(
            "This is one pod of an indexed Kubernetes job. To train one run on all of them, run: "
            f"{install_line('jax[k8s]')}. For each to train a run of its own, add --processes 1."
        )
    return Place(None, address)  # JAX has no name for this method, and tries each in turn.


def place_on_host() -> tuple[int, int]:
    """This process's number among those to which a launcher shows the same GPUs, and how many."""
    environment = os.environ
    if size := environment.get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return int(environment.get("OMPI_COMM_WORLD_LOCAL_RANK", 0)), int(size)
    on_node = int(environment.get("SLURM_GPUS_ON_NODE", 0))
    if "SLURM_GPUS_PER_TASK" in environment or cards.visible_count() < on_node:
        return 0, 1
    # Such as "2(x3),1", for three nodes with two tasks and a fourth with one.
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [int(count) for count, times in counts for _ in range(int(times or 1))]
    if not by_node:
        return 0, 1
    node = int(environment.get("SLURM_NODEID", 0))
    return int(environment.get("SLURM_LOCALID", 0)), by_node[node]


def own_gpus(rank: int, sharing: int) -> list[int] | None:
    """An equal share of the visible GPUs. JAX alone would take the one numbered `rank`."""
    if not (count := cards.visible_count()) or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    if count < sharing or sharing <= 1:  # The launcher may show each process only its own.
        return list(range(count))
    each = count // sharing
    return list(range(rank * each, (rank + 1) * each))
