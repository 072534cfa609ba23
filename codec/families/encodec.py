"""The encoder and the decoder, each a list of layers that training may also run one by one."""

from collections.abc import Iterator

import flax.linen as nn
import jax.numpy as jnp

from codec.config.architecture import ModelConfig, Norm, SEANetConfig
from codec.nn.layers import Conv, Layer, Residual, Upsample
from codec.nn.lstm import LSTM
from codec.nn.padding import Lengths, Signal


def _norm(network: SEANetConfig, depth: int) -> Norm:
    """`depth` counts blocks from the audio: the outermost convolution, each stride, the innermost convolution."""
    return "none" if depth < network.plain_outer_blocks else network.norm


def _residuals(network: SEANetConfig, level: int) -> Iterator[Layer]:
    for index in range(network.residual_layers):
        yield Residual(
            network, _norm(network, level + 1), network.dilation_base**index, name=f"residual_{level}_{index}"
        )


def encoder_layers(config: ModelConfig) -> list[Layer]:
    levels = len(config.strides)
    layers: list[Layer] = [
        Conv(config, _norm(config, 0), config.filters, config.kernel_size, activate=False, name="input")
    ]
    for level, stride in enumerate(config.strides):
        width = config.filters << (level + 1)
        layers += _residuals(config, level)
        layers.append(Conv(config, _norm(config, level + 1), width, 2 * stride, stride, name=f"down_{level}"))
    if config.lstm_layers:
        layers.append(LSTM(config.lstm_layers, name="lstm"))
    return [*layers, Conv(config, _norm(config, levels + 1), config.latent_dim, config.last_kernel_size, name="output")]


def decoder_layers(config: ModelConfig) -> list[Layer]:
    network = config.decoder_network
    levels = len(network.strides)
    width = network.filters << levels
    layers: list[Layer] = [
        Conv(network, _norm(network, levels + 1), width, network.kernel_size, activate=False, name="input")
    ]
    if network.lstm_layers:
        layers.append(LSTM(network.lstm_layers, name="lstm"))
    for level, stride in reversed(list(enumerate(network.strides))):
        width = network.filters << level
        layers.append(
            Upsample(network, _norm(network, level + 1), width, stride, config.trim_right, name=f"up_{level}")
        )
        layers += _residuals(network, level)
    return [*layers, Conv(network, _norm(network, 0), config.channels, network.last_kernel_size, name="output")]


def _run(layers: list[Layer], x: Signal, lengths: Lengths) -> Signal:
    for layer in layers:
        x = layer(x, lengths)
        lengths = None if lengths is None else jnp.asarray(layer.output_length(lengths))
    return x


def finish(config: ModelConfig, x: Signal) -> Signal:
    """What follows the decoder's last layer."""
    return jnp.tanh(x) if config.output_tanh else x


class Encoder(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, audio: Signal, lengths: Lengths = None) -> Signal:
        return _run(encoder_layers(self.config), audio, lengths)


class Decoder(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, latents: Signal, lengths: Lengths = None) -> Signal:
        return finish(self.config, _run(decoder_layers(self.config), latents, lengths))
