"""The value of `train.precision` where neither the recipe nor the command states one."""

import jax

from codec.config import Config
from codec.runs.folder import Run

_WITHOUT_BFLOAT16 = ("5.", "6.", "7.")
"""The compute capabilities of NVIDIA's cards before the A100, such as the T4 and the V100."""


def chosen(config: Config, run: Run, device: jax.Device) -> Config:
    """The config with the run's own precision, or for a new run with the fastest one on this device."""
    if run.exists() and run.steps():
        precision = run.record().config["train"].get("precision", "float32")
    else:
        precision = "bfloat16" if _has_bfloat16(device) and not config.train.true_float32 else "float32"
    return config.model_copy(update={"train": config.train.model_copy(update={"precision": precision})})


def _has_bfloat16(device: jax.Device) -> bool:
    return device.platform != "cpu" and not getattr(device, "compute_capability", "").startswith(_WITHOUT_BFLOAT16)
