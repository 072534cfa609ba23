"""Which GPUs each process takes.

Launchers differ in what they tell a process and in what they let it see, so this trusts none of them. The processes
compare the GPUs that they see, and those that see the same ones divide them.
"""

import importlib.util
import os
import re
import socket
import subprocess
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import jax

from parallel.errors import ParallelError

_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class View(NamedTuple):
    """The GPUs that one process sees, in the order in which JAX will number them."""

    names: Sequence[str]
    """A name for each GPU: its UUID, or else the machine's name and the GPU's number."""
    certain: bool = True
    """Whether equal names mean the same GPU. Without the driver's list, two confined tasks may each have a GPU 0."""


def listed() -> list[str] | None:
    """Return the UUIDs of the NVIDIA GPUs that this process may open, or None if the driver cannot be asked."""
    try:
        output = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return re.findall(r"^GPU \d+:.*?(?:\(UUID: (.*)\))?$", output, re.MULTILINE)


def view(environment: Mapping[str, str] = os.environ) -> View:
    """Return the GPUs that this process sees, given the driver's list and the variables that hide some of it."""
    uuids, machine = listed(), socket.gethostname()
    chosen = next((environment[key] for key in _VISIBILITY if key in environment), None)
    if chosen is None:
        count = len(uuids if uuids is not None else list(Path("/dev").glob("nvidia[0-9]*")))
        chosen = ",".join(map(str, range(count)))
    names = []
    for name in (part.strip() for part in chosen.split(",")):
        if not name or name.startswith("-"):
            break  # The driver also ignores everything from the first invalid entry on.
        known = uuids and name.isdecimal() and int(name) < len(uuids) and uuids[int(name)]
        names.append(known or f"{machine}/{name}")
    return View(names, certain=uuids is not None)


def share(views: Sequence[View], index: int) -> list[int] | None:
    """Return the numbers of the GPUs that process `index` takes, among those that it sees. None means all of them.

    `views` has every process's `view()`, in the order of their indices.
    """
    own = views[index]
    sharing = [other for other, seen in enumerate(views) if list(seen.names) == list(own.names)]
    if len(sharing) == 1 or not own.names or (len(own.names) == 1 and not own.certain):
        return None
    if len(own.names) % len(sharing):
        raise ParallelError(
            f"{len(sharing)} processes on one machine see the same {len(own.names)} GPUs, which do not divide evenly "
            "among them. Start one process for each GPU or for each machine, or give each its JAX_LOCAL_DEVICE_IDS."
        )
    each = len(own.names) // len(sharing)
    first = sharing.index(index) * each
    return list(range(first, first + each))


def take(numbers: Sequence[int] | None) -> None:
    """Limit JAX to these GPUs, or with None allow all. Call it before JAX first looks for devices."""
    for kind in ("cuda", "rocm"):
        jax.config.update(f"jax_{kind}_visible_devices", "all" if numbers is None else ",".join(map(str, numbers)))


def chosen_by_user(environment: Mapping[str, str] = os.environ) -> bool:
    """Return whether the user has chosen this process's GPUs, with JAX_LOCAL_DEVICE_IDS."""
    return bool(environment.get("JAX_LOCAL_DEVICE_IDS"))


def supported() -> bool:
    """Return whether this JAX can use a GPU and is allowed to. This does not start JAX's backends."""
    plugins = " ".join(plugin.name for plugin in metadata.entry_points(group="jax_plugins"))
    return _first_platform() in ("", "cuda", "rocm", "gpu") and ("cuda" in plugins or "rocm" in plugins)


def only_cpu_expected() -> bool:
    """Return whether JAX will compute on the CPU, as far as can be told before it starts its backends."""
    if platform := _first_platform():
        return platform == "cpu"
    return not importlib.util.find_spec("libtpu") and not (supported() and view().names)


def _first_platform() -> str:
    return (jax.config.values["jax_platforms"] or "").split(",")[0]
