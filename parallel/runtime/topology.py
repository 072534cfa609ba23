"""TPU devices that can be compiled for on a machine that has none."""

import importlib.util
import os
import re

import jax

from parallel.errors import ParallelError


def tpu_devices(name: str) -> list[jax.Device]:
    """Return the devices of a topology such as `v5e:2x4`. Programs really compile for them, but cannot run."""
    if not re.fullmatch(r"v\d+[a-z]*:\d+(x\d+){1,2}", name):
        raise ParallelError(f"{name} is not a TPU topology. Write the chip and its grid, such as v5e:2x4 or v4:2x2x2.")
    if importlib.util.find_spec("libtpu") is None:
        raise ParallelError('Compiling for a TPU needs its compiler, though no TPU: pip install "jax[tpu]".')
    # Otherwise the library asks a cloud's metadata server which TPU it is on, and waits for the answer.
    for key, value in {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
    }.items():
        os.environ.setdefault(key, value)
    from jax.experimental import topologies

    try:
        return topologies.get_topology_desc(name, "tpu").devices
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
        raise ParallelError(f"Cannot compile for {name}: {reason}") from None
