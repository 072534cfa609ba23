"""Finding out whether this process is one of several, and joining the others."""

import importlib.util
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import jax

from parallel.errors import ParallelError
from parallel.runtime import gpus, host

_LAUNCHERS = {
    # Its variables for the number of processes and for this one's index, and one that only its launched tasks have.
    "torchrun": ("WORLD_SIZE", "RANK", "MASTER_ADDR"),
    "ompi": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "slurm": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NODELIST"),
}


@dataclass(frozen=True)
class Cluster:
    launcher: str
    """flags, torchrun, ompi, slurm or tpu."""
    count: int | None = None
    index: int | None = None
    """Both None on a TPU pod, where only joining tells."""
    coordinator: str | None = None
    """None where the launcher does not name one."""
    one_machine: bool = False
    """Whether the launcher says that all processes are on this machine."""

    @property
    def needs_address(self) -> bool:
        """Whether process 0 has to say where it listens. JAX can tell that for a TPU pod and for SLURM's nodes."""
        return self.coordinator is None and (self.launcher == "ompi" or self.one_machine)


def detect(
    coordinator: str | None = None,
    count: int | None = None,
    index: int | None = None,
    environment: Mapping[str, str] = os.environ,
) -> Cluster | None:
    """From the arguments, or else from a launcher's variables. None for a process on its own. Nothing is contacted."""
    launcher = next((name for name, keys in _LAUNCHERS.items() if all(key in environment for key in keys)), None)
    if count is not None or index is not None or (coordinator and not launcher):
        if coordinator is None or count is None or index is None:
            raise ParallelError("--coordinator, --num-processes and --process-id go together.")
        launcher = "flags"
    elif launcher:
        count, index = (_number(environment, key) for key in _LAUNCHERS[launcher][:2])
    else:
        return Cluster("tpu") if _on_tpu(environment) else None
    if launcher == "torchrun":
        # torchrun's agent may be listening on MASTER_PORT itself.
        port = _number(environment, "MASTER_PORT") + (environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True")
        coordinator = coordinator or f"{environment['MASTER_ADDR']}:{port}"
    coordinator = coordinator or environment.get("JAX_COORDINATOR_ADDRESS")
    one_machine = {
        "ompi": environment.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(count),
        "slurm": environment.get("SLURM_STEP_NUM_NODES") == "1",
    }.get(launcher, False)
    if not 0 <= index < count:
        raise ParallelError(f"Process {index} cannot be one of {count}: they are numbered from 0.")
    if coordinator is not None and not (all(parts := coordinator.rpartition(":")) and _is_port(parts[2])):
        raise ParallelError(f"The coordinator must be HOST:PORT, with a port from 1 to 65535, not {coordinator}.")
    return Cluster(launcher, count, index, coordinator, one_machine) if count > 1 else None


def own_address(cluster: Cluster) -> str:
    """Where process 0 can listen: a port that is free now, unless JAX_COORDINATOR_PORT names one."""
    name = "127.0.0.1" if cluster.one_machine else socket.gethostname()
    with socket.socket() as probe:
        probe.bind((name if cluster.one_machine else "", 0))
        return f"{name}:{os.environ.get('JAX_COORDINATOR_PORT') or probe.getsockname()[1]}"


def join(cluster: Cluster, patience_seconds: float, joining_seconds: float | None = None) -> None:
    """JAX's own deadlines end a job without naming anybody, so they are set to `patience_seconds`, beyond ours.

    `joining_seconds` is a shorter one for the joining itself, where no watchdog runs yet.
    """
    # Otherwise equal programs hang when they were traced from different paths, or one came from a cache.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # Otherwise JAX takes SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    loopback = (cluster.coordinator or "").startswith(("127.", "localhost:"))
    if cluster.index == 0 and cluster.coordinator:
        _check_port_is_free(cluster.coordinator, loopback)
    detection = {"slurm": "slurm", "tpu": None}.get(cluster.launcher, "deactivate")
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.count,
            cluster.index,
            cluster_detection_method="deactivate" if cluster.coordinator else detection,
            coordinator_bind_address=cluster.coordinator if loopback else None,
            initialization_timeout=int(joining_seconds or patience_seconds),
            heartbeat_timeout_seconds=int(patience_seconds),
            shutdown_timeout_seconds=30,
        )
    except ValueError as error:
        raise ParallelError(
            f"Could not join the other processes ({error}). Give --coordinator HOST:PORT --num-processes N "
            "--process-id I, also for a single process."
        ) from None
    if cluster.launcher != "tpu":
        own = gpus.view() if gpus.supported() else gpus.View([])
        views = host.exchange(own, patience_seconds)
        if own.names and not gpus.chosen_by_user():
            gpus.take(gpus.share([gpus.View(*view) for view in views], host.process_id()))
        _use_equal_threads(patience_seconds)


def _use_equal_threads(patience_seconds: float) -> None:
    """XLA orders a CPU program's collectives differently for another number of threads, and the job then hangs.

    So all processes use as many as the one with the fewest cores. JAX's cache does not key on that number, and only
    process 0 finds its programs there, so each number gets a cache of its own.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    chosen = os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or ""
    threads = min(host.exchange(int(chosen) if chosen.isdecimal() else cores, patience_seconds))
    if gpus.only_cpu_expected():
        os.environ["PJRT_NPROC"] = str(threads)
        if cache := jax.config.jax_compilation_cache_dir:
            jax.config.update("jax_compilation_cache_dir", os.path.join(cache, f"threads-{threads}"))


def _is_port(text: str) -> bool:
    return text.isdecimal() and 0 < int(text) < 1 << 16


def _check_port_is_free(coordinator: str, loopback: bool) -> None:
    """JAX crashes, without a Python error, on a port that is taken."""
    name, _, port = coordinator.rpartition(":")
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((name if loopback else "", int(port)))
        except OSError as error:
            raise ParallelError(
                f"Cannot listen at {coordinator}: {error.strerror}. Give another port with --coordinator."
            ) from None


def _number(environment: Mapping[str, str], key: str) -> int:
    if not environment.get(key, "").isdecimal():
        raise ParallelError(f"The launcher's {key} should be a number, not {environment.get(key)!r}.")
    return int(environment[key])


def _on_tpu(environment: Mapping[str, str]) -> bool:
    if environment.get("JAX_PLATFORMS", "tpu").split(",")[0] not in ("tpu", ""):
        return False
    if "TPU_WORKER_HOSTNAMES" in environment:
        return "," in environment["TPU_WORKER_HOSTNAMES"]
    # A Cloud TPU VM sets no variable. It has the library, and its chips as devices.
    return bool(
        importlib.util.find_spec("libtpu") and [*Path("/dev").glob("accel[0-9]*"), *Path("/dev/vfio").glob("[0-9]*")]
    )
