"""Process-wide settings that suit a command, and that a library must not impose."""

import os
from pathlib import Path


def cache_compilations() -> None:
    """Keep compiled programs between commands, unless the user has chosen a place."""
    import jax

    if jax.config.jax_compilation_cache_dir is None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "encodec-jax" / "xla"
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
