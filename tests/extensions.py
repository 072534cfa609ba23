"""A user's family, discriminator and loss, written with public names alone. Importing this registers them."""

import flax.linen as nn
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
