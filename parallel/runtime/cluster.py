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
    # Each launcher's variables: the number of processes, this one's index, and one that only a launched task has.
    "torchrun": ("WORLD_SIZE", "RANK", "MASTER_ADDR"),
    "ompi": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "slurm": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NODELIST"),
}


@dataclass(frozen=True)
class Cluster:
    """This process's place in a job of several, as far as its launcher tells."""

    launcher: str
    """What started the process: "flags", "torchrun", "ompi", "slurm" or "tpu"."""
    count: int | None = None
    """The number of processes. It is None on a TPU pod, where only joining tells."""
    index: int | None = None
    """This process's number, from 0. It is None on a TPU pod."""
    coordinator: str | None = None
    """The HOST:PORT at which process 0 listens, or None if the launcher does not name it."""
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
    """Return this process's cluster, or None if it runs alone. Nothing is contacted.

    The coordinator's address, the number of processes and this one's index come from the arguments if they are given,
    and otherwise from a launcher's variables in `environment`.
    """
    launcher = _find_launcher(environment)
    if count is not None or index is not None or (coordinator and not launcher):
        if coordinator is None or count is None or index is None:
            raise ParallelError("--coordinator, --num-processes and --process-id go together.")
        launcher = "flags"
    elif launcher:
        count, index = (_number(environment, key) for key in _LAUNCHERS[launcher][:2])
    else:
        return Cluster("tpu") if _on_tpu(environment) else None
    if launcher == "torchrun":
        port = _number(environment, "MASTER_PORT")
        if environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            port += 1  # torchrun's agent is listening on MASTER_PORT itself.
        coordinator = coordinator or f"{environment['MASTER_ADDR']}:{port}"
    coordinator = coordinator or environment.get("JAX_COORDINATOR_ADDRESS")
    one_machine = {
        "ompi": environment.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(count),
        "slurm": environment.get("SLURM_STEP_NUM_NODES") == "1",
    }.get(launcher, False)
    if not 0 <= index < count:
        raise ParallelError(f"Process {index} cannot be one of {count}: they are numbered from 0.")
    if coordinator is not None and not _is_host_and_port(coordinator):
        raise ParallelError(f"The coordinator must be HOST:PORT, with a port from 1 to 65535, not {coordinator}.")
    return Cluster(launcher, count, index, coordinator, one_machine) if count > 1 else None


def own_address(cluster: Cluster) -> str:
    """Return a HOST:PORT at which process 0 can listen. The port is JAX_COORDINATOR_PORT, or else a free one."""
    name = "127.0.0.1" if cluster.one_machine else socket.gethostname()
    with socket.socket() as probe:
        probe.bind((name if cluster.one_machine else "", 0))
        return f"{name}:{os.environ.get('JAX_COORDINATOR_PORT') or probe.getsockname()[1]}"


def join(cluster: Cluster, patience_seconds: float, joining_seconds: float | None = None) -> None:
    """Connect to the other processes, and divide this machine's GPUs and threads. Call it before JAX finds devices.

    JAX's own deadlines end a job without naming any process, so they are set to `patience_seconds`, which should lie
    beyond the watchdog's. `joining_seconds` is a shorter deadline for the joining itself, if no watchdog runs yet.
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
    """Make every process use as many threads as the one with the fewest cores.

    XLA orders a CPU program's collectives differently for another number of threads, and the job then hangs. JAX's
    cache does not key on that number, and only process 0 finds its programs there, so each number gets its own cache.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    chosen = os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or ""
    threads = min(host.exchange(int(chosen) if chosen.isdecimal() else cores, patience_seconds))
    if gpus.only_cpu_expected():
        os.environ["PJRT_NPROC"] = str(threads)
        if cache := jax.config.values["jax_compilation_cache_dir"]:
            jax.config.update("jax_compilation_cache_dir", os.path.join(cache, f"threads-{threads}"))


def _find_launcher(environment: Mapping[str, str]) -> str | None:
    for name, variables in _LAUNCHERS.items():
        if all(variable in environment for variable in variables):
            return name
    return None


def _is_host_and_port(address: str) -> bool:
    name, _, port = address.rpartition(":")
    return bool(name) and port.isdecimal() and 0 < int(port) < 1 << 16


def _check_port_is_free(coordinator: str, loopback: bool) -> None:
    """Refuse a port that is taken. JAX would crash on it, without a Python error."""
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
    if importlib.util.find_spec("libtpu") is None:
        return False
    return any(Path("/dev").glob("accel[0-9]*")) or any(Path("/dev/vfio").glob("[0-9]*"))
