"""Telling models apart, so that codes are never decoded with the wrong one."""

import hashlib
import json
from typing import NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict

from codec.config import ModelConfig, resolve_model
from codec.module import quantizer_variables
from codec.nn.interface import Variables

OWN_NAME = "encodec_jax"
META_NAMES = ("encodec_24khz", "encodec_48khz")


class Fingerprint(NamedTuple):
    """Stored in files: what goes into it must never change."""

    codebooks: str
    """A hash of what codes mean. Fine-tuning with a frozen quantizer keeps it."""
    weights: str

    def __str__(self) -> str:
        return "-".join(filter(None, self))

    def starts_with(self, start: "Fingerprint") -> bool:
        """Packets and people give only the first digits of each half, and may give none of the weights'."""
        return self.codebooks.startswith(start.codebooks) and self.weights.startswith(start.weights)

    def has_codebooks_of(self, start: "Fingerprint") -> bool:
        return self.codebooks.startswith(start.codebooks)


def fingerprint(config: ModelConfig, variables: Variables) -> Fingerprint:
    framing = config.sample_rate, config.channels, config.hop, config.segment_length, config.segment_stride
    codebooks = hashlib.sha256(repr((*framing, config.loudness_scale, *config.framing())).encode())
    if config.quantizer.kind != "rvq":  # The first files knew no other kind.
        # Without the defaults, so that a class can gain a key and keep its models' fingerprints.
        keys = json.dumps(config.quantizer.model_dump(mode="json", exclude_defaults=True), sort_keys=True)
        codebooks.update(f"{config.codebook_size} {keys}".encode())
    read = config.build_quantizer().fingerprinted(quantizer_variables(variables))
    for _, array in sorted(flatten_dict(read).items()):
        codebooks.update(np.ascontiguousarray(array, "<f4").data)
    weights = hashlib.sha256()
    for _, value in sorted(flatten_dict(variables["params"]).items()):
        weights.update(np.ascontiguousarray(value, "<f4").data)
    return Fingerprint(codebooks.hexdigest()[:16], weights.hexdigest()[:16])


def meta_name(config: ModelConfig) -> str | None:
    """The name of Meta's model with this architecture."""
    models = {name: resolve_model(name).model_copy(update={"bandwidths": config.bandwidths}) for name in META_NAMES}
    return next((name for name, model in models.items() if model == config), None)
