"""Descript's own model, discriminators and losses, with the real audiotools under them."""

import importlib.util
import sys
import warnings
from unittest.mock import MagicMock

# audiotools and dac import these for their commands, previews and experiment folders, which nothing here calls.
for _name in ("argbind", "ffmpy", "flatten_dict", "markdown2", "randomname", "torch.utils.tensorboard"):
    sys.modules.setdefault(_name, MagicMock(__spec__=importlib.util.spec_from_loader(_name, None)))

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from audiotools import AudioSignal
    from dac.model import DAC, Discriminator
    from dac.model import discriminator as discriminators
    from dac.nn import loss as losses

__all__ = ["DAC", "AudioSignal", "Discriminator", "discriminators", "losses"]

DAC_WARNINGS = "ignore:::(torch|dac|audiotools|librosa|julius).*"
"""They warn about their own deprecations and about empty mel bands."""
