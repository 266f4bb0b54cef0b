"""What JAX is told under each launcher. Nothing here connects to anything."""

import importlib.util

import jax
import pytest

from trainer import InputError
from trainer.core.engine.devices import cluster
from trainer.core.engine.devices.launchers import Membership, Place, find_place

SRUN = {"SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": 8, "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
MPI = {"OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_RANK": 3, "CUDA_VISIBLE_DEVICES": "0,1"}
MPI |= {"OMPI_COMM_WORLD_LOCAL_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_RANK": 1}
POD = {"KUBERNETES_SERVICE_HOST": "localhost", "JOB_COMPLETION_INDEX": 1}


@pytest.fixture
def under(monkeypatch):
    def find(variables, *given):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return find_place(Membership(*given))

    return find


@pytest.mark.parametrize(
    ("variables", "devices"),
    [
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2)", "SLURM_LOCALID": 2}, [2]),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x8)"}, [0, 1, 2, 3]),
        ({"SLURM_STEP_TASKS_PER_NODE": "4,2(x2)", "SLURM_NODEID": 2, "SLURM_LOCALID": 1}, [2, 3]),
        (
            {"SLURM_STEP_TASKS_PER_NODE": "4(x2)", "SLURM_LOCALID": 3, "CUDA_VISIBLE_DEVICES": 3},
            [0],
        ),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x4)", "SLURM_GPUS_PER_TASK": 4}, [0, 1, 2, 3]),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x4)", "SLURM_GPUS_ON_NODE": 8}, [0, 1, 2, 3]),
        ({"CUDA_VISIBLE_DEVICES": ""}, None),
    ],
)
def test_each_slurm_layout_gives_a_process_its_own_gpus(under, variables, devices):
    assert under(SRUN | variables) == Place("slurm", None, 8, None, devices)


def test_open_mpi_wins_over_the_slurm_job_around_it(under):
    with pytest.raises(InputError, match="Add --coordinator"):
        under(SRUN | MPI)
    assert under({}, "localhost:9") == Place("deactivate", "localhost:9", 4, 3, [1])
    assert under({"OMPI_MCA_orte_hnp_uri": "1.0;tcp://127.0.0.1:9"}).method == "ompi"
    assert under({}, None, 1) is None


def test_an_indexed_kubernetes_job_never_trains_alone_unasked(under, monkeypatch):
    assert under({"KUBERNETES_SERVICE_HOST": "localhost"}) is None
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"jax\[k8s\].*--processes 1"):
        under(POD)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    assert under({}) == under({}, "auto") == Place(None)


def test_the_leader_is_the_process_that_jax_numbers_first(monkeypatch):
    monkeypatch.setattr(cluster, "is_alone", lambda: False)
    monkeypatch.setattr(jax, "process_index", lambda: 1)  # Its process_id is still 0.
    assert not cluster.is_leader()
