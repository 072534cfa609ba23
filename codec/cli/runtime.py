"""Process-wide settings that suit a command, and that a library must not impose."""

import ctypes
import os
import platform
import re
import signal
import sys
import warnings
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from codec.files import cache_folder

CACHE_WARNING = "Error (reading|writing) persistent compilation cache entry for '(?P<program>.*?)'"
"""The start of JAX's warning. An entry's file name is its program's name and a hash."""


def cache_compilations(shared: Path | None = None) -> None:
    """Keep traced and compiled programs between commands, unless the user has chosen a place.

    Several processes need a `shared` folder. Only the first writes to the cache, and if it alone finds a program there,
    the others wait for ever for its part in tuning that program.
    """
    import jax

    from codec import traces

    traces.keep_in(cache_folder() / "traces")
    _replace_damaged_programs()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(shared or cache_folder() / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1 if shared else 0.05)
    # XLA would write a GPU's tuning results into the folder itself, and a write that fails there fails the compilation.
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    # Source locations would make a cached program depend on who called it.
    jax.config.update("jax_traceback_in_locations_limit", 0)


def _replace_damaged_programs() -> None:
    """Hide JAX's warnings about its cache, since it compiles instead, and remove the entry if it is damaged.

    JAX writes an entry in place and never replaces one. What a full disk or a kill left half written would otherwise
    cost a warning and a compilation in every later command.
    """
    import jax

    show = warnings.showwarning

    def repair_or_show(message: Warning | str, *details: Any, **options: Any) -> None:
        if not (found := re.match(CACHE_WARNING, str(message))):
            show(message, *details, **options)
        else:
            with suppress(OSError):
                for entry in Path(jax.config.values["jax_compilation_cache_dir"]).glob(f"{found['program']}-*-cache"):
                    _remove_if_damaged(entry)

    warnings.filterwarnings("always", CACHE_WARNING)
    warnings.showwarning = repair_or_show


def _remove_if_damaged(entry: Path) -> None:
    """If JAX compresses with Zstandard instead, whole entries of the same name go too, and are compiled once more."""
    try:
        zlib.decompress(entry.read_bytes())
    except zlib.error:
        entry.unlink()


def use_only_the_cpu() -> None:
    """With an accelerator's compiler installed, JAX would look for such a device to run on."""
    import jax

    jax.config.update("jax_platforms", "cpu")


def allow_the_cpu_too() -> None:
    """The first weights are computed on the CPU, also if JAX_PLATFORMS names only an accelerator."""
    import jax

    if (chosen := jax.config.values["jax_platforms"]) and "cpu" not in chosen.split(","):
        jax.config.update("jax_platforms", f"{chosen},cpu")


def allow_slow_collectives() -> None:
    """XLA aborts when one CPU device waits 40 s for another, as stages may. The watchdog ends a real hang."""
    flags = os.environ.get("XLA_FLAGS", "")
    for name in ("call_terminate_timeout", "call_warn_stuck_timeout", "timeout"):
        if (flag := f"--xla_cpu_collective_{name}_seconds") not in flags:
            flags += f" {flag}=1000000"
    os.environ["XLA_FLAGS"] = flags.strip()


def compile_independently() -> None:
    """XLA divides the tuning of a GPU program among all processes, and so waits for those that do not compile it."""
    flags = os.environ.get("XLA_FLAGS", "")
    if "--xla_gpu_shard_autotuning" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_shard_autotuning=false".strip()


def unwind_on_sigterm() -> None:
    """Make SIGTERM raise SystemExit, so that a command which is told to end still removes its unfinished output."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def keep_freed_memory() -> None:
    """XLA allocates a step's buffers afresh each time. If glibc returns them to the system, every page faults again."""
    from parallel.runtime import gpus

    # Beside an accelerator the buffers are not the host's, and one arena would only make the loader's threads queue.
    if platform.libc_ver()[0] == "glibc" and gpus.only_cpu_expected():
        trim_threshold, top_pad, mmap_threshold, arena_max = -1, -2, -3, -8
        # Only the main arena can keep blocks of more than 64 MiB, and a glibc before 2.35 accepts only the lower
        # threshold. Blocks over 1 GiB are still returned: fragmentation can double what they take.
        settings = [(arena_max, 1), (mmap_threshold, 1 << 25), (mmap_threshold, 1 << 30)]
        for parameter, value in (*settings, (trim_threshold, -1), (top_pad, 1 << 26)):
            ctypes.CDLL(None).mallopt(parameter, value)
