"""Starting JAX's devices, and saying why they do not start."""

import re

import jax

from parallel.errors import ParallelError


def start() -> None:
    """Start JAX's backends, or explain why they do not start. Every process has to take part in this."""
    try:
        found = jax.default_backend()
    except RuntimeError as error:
        raise ParallelError(explain(error) or str(error)) from None
    # JAX passes over a GPU platform that has no device, if another platform is listed too.
    wanted = (jax.config.values["jax_platforms"] or "cpu").split(",")[0]
    if found == "cpu" and wanted != "cpu":
        raise ParallelError(
            f"JAX_PLATFORMS asks for {wanted}, and JAX finds no such device. Check that this job or "
            "container was given one, or unset it to use the CPU."
        )


def explain(error: RuntimeError) -> str | None:
    """Return what to tell the user if `error` is JAX's failure to start a backend, which any first use may raise."""
    if not str(error).startswith("Unable to initialize backend"):
        return None
    # JAX ends with advice of its own, in brackets.
    cause = re.split(r"\n| \((?:set JAX_PLATFORMS|you may need to)", str(error))[0].rstrip(". ")
    return (
        f"JAX could not start its devices. {cause}. Check that no other job holds them, and the driver. "
        "To use the CPU instead, set JAX_PLATFORMS=cpu."
    )
