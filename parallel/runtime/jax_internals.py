"""The only file that reaches into JAX's private modules, which may change with any release."""

from typing import Any

import jax

from parallel.errors import ParallelError

_STATE_ATTRIBUTES = ("process_id", "num_processes", "coordinator_address", "client")
_CLIENT_METHODS = ("key_value_set", "key_value_dir_get")


def distributed_state() -> Any:
    """Return the state of `jax.distributed`, after checking that it has everything that this package uses.

    JAX has no public way to the launcher's process number, the coordinator's address or its key-value store.
    """
    try:
        from jax._src.distributed import global_state
    except ImportError:
        raise _unsupported("global_state") from None
    for name in _STATE_ATTRIBUTES:
        if not hasattr(global_state, name):
            raise _unsupported(f"global_state.{name}")
    if global_state.client is not None:  # There is none until the process has joined others.
        for name in _CLIENT_METHODS:
            if not hasattr(global_state.client, name):
                raise _unsupported(f"global_state.client.{name}")
    return global_state


def _unsupported(name: str) -> ParallelError:
    return ParallelError(
        f"JAX {jax.__version__} has no jax._src.distributed.{name}, which is needed to coordinate processes. "
        'Update encodec-jax, or install a JAX that has it: pip install "jax==0.12.1".'
    )
