"""Several processes that train one run. With one process, everything here is a plain call."""

import ipaddress
import itertools
import json
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np

from trainer.config.errors import InputError, RunError, TrainerError
from trainer.core.engine.devices import cards
from trainer.core.engine.devices.launchers import Membership, Place, find_place, own_gpus
from trainer.core.engine.host import files
from trainer.core.engine.host.background import in_background

# Encoding data or checking large files may rightly take long; heartbeats catch a dead peer.
PATIENCE = 24 * 3600
_BIND = "JAX_COORDINATOR_BIND_ADDRESS"
_WHERE = (
    "Process 0 listens only at what the coordinator's name means on its own host. If that is not "
    f"where the others reach it, give an IP address, or set {_BIND}=HOST:PORT."
)
_exchanges = itertools.count()
_topics = itertools.count()


def join(membership: Membership, timeout: float) -> None:
    """Connect to the other processes, if the command line or a launcher says that there are any."""
    if jax.distributed.is_initialized() or not (place := find_place(membership)):
        return
    seconds = max(int(timeout), 1)
    # JAX's preemption service would take SIGTERM away from our own handler.
    jax.config.update("jax_enable_preemption_service", False)
    # Heartbeats go on while a collective is stuck, and Gloo would wait for half an hour.
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"--xla_cpu_collective_timeout_seconds={seconds} {flags}".strip()
    try:
        in_background(partial(_initialize, place, seconds)).result(seconds)
    except TimeoutError:
        raise RunError(
            f"Not all the processes joined within {seconds} s. Check that each has started and can "
            f"reach the coordinator, or raise devices.timeout. {_WHERE}"
        ) from None
    except (ValueError, RuntimeError) as error:
        raise RunError(
            f"Could not join the other processes: {files.reason(error)}. Give --coordinator, "
            f"--processes and --process-id, or --processes 1 to train alone. {_WHERE}"
        ) from None
    if place.method == "deactivate" and not is_alone():
        _divide_gpus(place, seconds)


def _divide_gpus(place: Place, timeout: float) -> None:
    """With no launcher to say so, processes tell each other which of them see the same GPUs."""
    own = [socket.gethostname(), cards.selection(), cards.device_files()]
    everyone = gather(own, timeout, _connection().process_id)
    is_wanted = cards.has_gpu() and jax.config.values["jax_platforms"] != "cpu"
    if not is_wanted or place.local_devices or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return
    sharing = everyone.count(own)
    if cards.visible_count() < sharing:
        raise InputError(
            f"--processes: {sharing} of them share this host's {cards.visible_count()} GPU(s), "
            'and each needs one of its own. Start fewer here, or set devices.platform = "cpu".'
        )
    use_gpus(everyone[: _connection().process_id].count(own), sharing)


def use_gpus(rank: int, sharing: int) -> None:
    """Before JAX starts, keep to a share of the host's GPUs, or to the memory that is needed."""
    if sharing > 1 and (own := own_gpus(rank, sharing)):
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))
        if cards.visible_count() < sharing:
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _initialize(place: Place, seconds: int) -> None:
    """Left alone, JAX listens on every interface. It has no public way to tell its own address."""
    from jax._src import clusters, xla_bridge

    address = place.coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    if not address:
        detect = clusters.ClusterEnv.auto_detect_unset_distributed_params
        address = detect(None, place.processes, place.process_id, None, place.method, seconds)[0]
    if not address:
        raise ValueError("no launcher names a coordinator")
    if _is_loopback(address):
        # Gloo would listen on the address of the host's name, and JAX has no setting for that.
        gloo = xla_bridge._jax.make_gloo_tcp_collectives
        xla_bridge._jax.make_gloo_tcp_collectives = partial(gloo, hostname="127.0.0.1")
    jax.distributed.initialize(
        address,
        place.processes,
        place.process_id,
        local_device_ids=place.local_devices,
        cluster_detection_method=place.method,
        coordinator_bind_address=os.environ.get(_BIND) or address,
        # At its own limit JAX aborts the process, so ours comes first.
        initialization_timeout=seconds + 30,
        heartbeat_timeout_seconds=seconds,
        shutdown_timeout_seconds=seconds,
    )


def leave() -> None:
    """Give the others a few seconds to finish, as they abort when the coordinator goes first."""
    if not is_alone():
        leaving = threading.Thread(target=jax.distributed.shutdown, daemon=True)
        leaving.start()
        leaving.join(5)


def is_leader() -> bool:
    """Whether this process is the one that writes the run folder and the logs."""
    # Orbax goes by this index too. On a TPU it is not the id with which the process joined.
    return is_alone() or jax.process_index() == 0


def is_alone() -> bool:
    return not jax.distributed.is_initialized() or _connection().num_processes == 1


def _connection() -> Any:
    """JAX has no public way to its coordinator, so only a run on several processes imports this."""
    from jax._src import distributed

    return distributed.global_state


def gather(value: Any, timeout: float, place: int | None = None) -> list[Any]:
    """Every process's JSON value, in order. All must call this in the same sequence.

    It goes through the coordinator rather than the devices, so it can time out. Given the `place`
    of this process in the order, it does not start JAX to ask for that.
    """
    if is_alone():
        return [value]
    client = _connection().client
    place = jax.process_index() if place is None else place
    number = next(_exchanges)
    with peers_may_fail():
        client.key_value_set(f"trainer/{number}/{place}", json.dumps(value))
        values = [
            client.blocking_key_value_get(f"trainer/{number}/{index}", int(timeout * 1000))
            for index in range(_connection().num_processes)
        ]
        if number:  # All have now finished reading the exchange before this one.
            client.key_value_delete(f"trainer/{number - 1}/{place}")
    return [json.loads(value) for value in values]


def new_topic() -> int:
    """All must call this in the same sequence."""
    return next(_topics)


def tell_leader(topic: int, value: Any, timeout: float) -> list[Any]:
    """Every process's JSON value for the leader, and none for the others, on any thread."""
    if is_alone():
        return [value]
    client = _connection().client
    keys = [f"trainer/topic-{topic}/{index}" for index in range(jax.process_count())]
    with peers_may_fail():
        if not is_leader():
            client.key_value_set(keys[jax.process_index()], json.dumps(value))
            return []
        others = [client.blocking_key_value_get(key, int(timeout * 1000)) for key in keys[1:]]
        client.key_value_delete(f"trainer/topic-{topic}/")
    return [value, *map(json.loads, others)]


def greatest(values: list[float], timeout: float) -> list[float]:
    """The maximum of each value over the processes."""
    return values if is_alone() else np.max(gather(values, timeout), axis=0).tolist()


def together(action: Callable[[], Any], timeout: float) -> list[Any]:
    """Each process's JSON result of `action`. An expected error on any is raised on all."""
    if is_alone():
        return [action()]
    try:
        mine = {"result": action()}
    except TrainerError as error:
        mine = {"problems": error.problems, "input": isinstance(error, InputError)}
    outcomes = gather(mine, timeout)
    for outcome in outcomes:
        if "problems" in outcome:
            raise (InputError if outcome["input"] else RunError)(*outcome["problems"])
    return [outcome["result"] for outcome in outcomes]


def by_leader(action: Callable[[], Any]) -> Any:
    """Once all processes are here, the leader alone does `action`, and all get its outcome."""
    gather(None, PATIENCE)
    return together(action if is_leader() else lambda: None, PATIENCE)[0]


@contextmanager
def peers_may_fail() -> Iterator[None]:
    """Turn the errors that a lost peer causes inside JAX into a short message."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        signs = ("gloo", "nccl", "deadline_exceeded", "unavailable", "coordinat")
        if is_alone() or not any(sign in str(error).lower() for sign in signs):
            raise
        raise RunError(
            f"Lost contact with another process ({str(error).splitlines()[0][:160]}). The "
            "checkpoints are whole; start all processes again with run --resume."
        ) from None


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
