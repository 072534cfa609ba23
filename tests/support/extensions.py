"""A user's family, discriminator, loss and quantizers, from public names alone. Importing this registers them."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import examples.own_quantizer  # noqa: F401
from codec import extend


class Softsign(extend.Layer):
    """It has no parameters."""

    def __call__(self, x, lengths=None):
        return nn.soft_sign(x)


@extend.register("shallow")
class Shallow(extend.Family):
    stride: int = 20
    width: int = 6

    @property
    def hop(self):
        return self.stride

    def encoder_layers(self):
        return [
            extend.Conv(self.width, 2 * self.stride, self.stride, activate=False, name="frames"),
            Softsign(name="squash"),
            extend.Conv(self.latent_dim, 3, name="mix"),
        ]

    def decoder_layers(self):
        return [extend.Conv(self.width, 3, name="mix"), extend.Upsample(self.channels, self.stride, name="samples")]


@extend.register("waves")
class Waves(extend.Discriminator):
    width: int = 3

    @nn.compact
    def __call__(self, audio):
        hidden = jnp.tanh(nn.Dense(self.width, dtype=self.dtype)(audio.reshape(len(audio), -1, 4)))
        return nn.Dense(1, dtype=self.dtype)(hidden), [hidden]


@extend.register("slope")
class Slope(extend.Loss):
    lag: int = 1

    def __call__(self, decoded, original):
        error = decoded - original
        return jnp.mean(jnp.square(error[:, self.lag :] - error[:, : -self.lag]))


@extend.register("levels")
class Levels(extend.Quantizer):
    """Codebook k rounds latent value k to even levels, over a range that follows the data."""

    decay: float = 0.9

    def setup(self):
        self.spread = self.variable("codebook", "spread", jnp.ones, self.codebooks)
        self.steps = self.variable("counters", "steps", jnp.zeros, ())

    def quantize(self, latents, active, step=None):
        x, middle = latents[..., : self.codebooks], (self.codebook_size - 1) / 2
        codes = jnp.clip(jnp.round((x / self.spread.value / 2 + 1) * middle), 0, 2 * middle).astype(jnp.int32)
        used = (jnp.arange(self.dim) < active[:, None])[:, None]
        values = used * (latents + jax.lax.stop_gradient(self.decode(codes) - latents))  # straight through
        return extend.Quantization(values, codes, statistics=jnp.square(x).mean((0, 1)))

    def decode(self, codes):
        used, middle = codes.shape[-1], (self.codebook_size - 1) / 2
        return jnp.pad((codes / middle - 1) * 2 * self.spread.value[:used], ((0, 0), (0, 0), (0, self.dim - used)))

    def start(self, variables, key, latents, trained):
        spread = jnp.sqrt(jnp.square(latents[:, : self.codebooks]).mean(0))
        return variables if trained else variables | {"codebook": {"spread": spread}}

    def update(self, state, statistics, settings):
        spread = self.decay * state["codebook"]["spread"] + (1 - self.decay) * jnp.sqrt(statistics)
        return extend.Update({"codebook": {"spread": spread}, "counters": {"steps": state["counters"]["steps"] + 1}})
