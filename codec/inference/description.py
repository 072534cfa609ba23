"""A model in a few words, for `codec info` and model cards."""

import jax

from codec.inference.model import Model


def facts(model: Model) -> dict[str, str]:
    config, kind, code_dim = model.config, model.config.quantizer.kind, model.config.build_quantizer().code_dim
    weights, codes = (
        sum(leaf.size for leaf in jax.tree.leaves(model.variables.get(name))) for name in ("params", "codebook")
    )
    values = f"{weights:,} parameters" + (f" and {codes:,} codebook values" if codes else "")
    traits = [
        *config.traits(),
        *(["loudness scale"] if config.loudness_scale else []),
        *([f"{config.segment_seconds:g} s segments"] if config.segment_seconds else []),
    ]
    return {
        "audio": config.describe_audio(),
        "architecture": ", ".join(traits),
        "quantizer": f"{config.codebooks} codebooks of {config.codebook_size} x {code_dim} ({kind})",
        "bandwidths": f"{config.describe_bandwidths()} kbps",
        "fingerprint": str(model.fingerprint),
        "size": f"{values} ({4 * (weights + codes) / 1e6:.1f} MB)",
    }
