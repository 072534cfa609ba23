"""Train a codec with a quantizer of your own, then save it, load it and compress with it.

    python examples/own_quantizer.py OUTPUT_FOLDER [STEPS]

The quantizer projects each frame onto a few spheres and keeps only the signs, so a code is a row of bits.
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp

import codec
from codec import extend


@extend.register("signs")
class SignQuantizer(extend.Quantizer):
    # Every quantizer has `codebooks`, `codebook_size` and `dim`. Fields added here become keys of `model.quantizer`.
    pull: float = 0.1

    def setup(self) -> None:
        self.bits = self.codebook_size.bit_length() - 1
        self.project_in = nn.Dense(self.codebooks * self.bits)
        self.project_out = nn.Dense(self.dim)

    def quantize(self, latents: jax.Array, active: jax.Array, step: object = None) -> extend.Quantization:
        """`latents` is [batch, frames, dim], and `active` says how many codebooks each example uses."""
        points = self.project_in(latents).reshape(*latents.shape[:2], self.codebooks, self.bits)
        points *= jax.lax.rsqrt(jnp.mean(jnp.square(points), -1, keepdims=True) + 1e-6)
        signs = jnp.where(points > 0, 1.0, -1.0)
        codes = jnp.sum((points > 0) << jnp.arange(self.bits), -1)
        used = (jnp.arange(self.codebooks) < active[:, None])[:, None, :, None]
        # The decoder sees the signs, and the encoder gets the gradient as if it had seen the points.
        passed = used * (points + jax.lax.stop_gradient(signs - points))
        values = self.project_out(passed.reshape(*latents.shape[:2], -1))
        return extend.Quantization(values, codes, {"pull": self.pull * jnp.mean(used * jnp.square(points - signs))})

    def decode(self, codes: jax.Array) -> jax.Array:
        """`codes` is [batch, frames, used], with any number of leading codebooks."""
        signs = 2.0 * (codes[..., None] >> jnp.arange(self.bits) & 1) - 1
        signs = jnp.pad(signs, ((0, 0), (0, 0), (0, self.codebooks - codes.shape[-1]), (0, 0)))
        return self.project_out(signs.reshape(*codes.shape[:2], -1))


def main(folder: Path, steps: int) -> None:
    overrides = {"model.quantizer.kind": "signs", "model.quantizer.pull": 0.05, "train.steps": steps}
    trained = codec.train("demo", out=folder / "run", overrides=overrides)
    trained.save(folder / "model")

    model = codec.load(folder / "model")  # This works in any program that has registered "signs".
    audio = codec.read_audio(folder / "run" / "samples" / "0_original.wav", model.sample_rate, model.channels)
    data = model.compress(audio, bandwidth=3.2)
    restored = model.decompress(data)
    print(f"{restored.shape[-1] / model.sample_rate:.1f} s of audio took {len(data):,} bytes.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 500)
