"""A long convolution between many channels with a third of the multiplications, for inference on a CPU.

The signal is cut into overlapping tiles of 16 steps. In each tile's Fourier transform, the convolution is one product
with a matrix for each frequency. A complex product takes three real ones (Gauss), so a kernel of 7 taps takes 23
matrix products for a tile's 10 outputs, in place of 70. The rounding errors are as small as those of the plain sum.
"""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_TILE = 16
_CHANNELS = range(128, 1024)
"""In a narrower layer the transforms cost more than they save. A wider one runs at the frame rate, where there is
little time to save, and a spectrum takes about three times the memory of its kernel."""


def pays(taps: int, inputs: int, outputs: int) -> bool:
    """Whether a kernel of this shape should be replaced by its `spectrum`."""
    return 5 <= taps <= 8 and inputs in _CHANNELS and outputs in _CHANNELS


@cache
def _transforms(taps: int) -> tuple[np.ndarray, ...]:
    """The matrices that take a tile and a kernel to the factors of each product, and the products to the outputs."""
    rows = []
    for frequency in range(_TILE // 2 + 1):
        phase = 2 * np.pi * frequency * np.arange(_TILE) / _TILE
        cos, sin = np.cos(phase), np.sin(phase)
        if frequency in (0, _TILE // 2):
            rows.append((cos, cos, cos / _TILE))
        else:
            # cos(a - b - c) for step a of the tile, tap b and output c, as a sum of three separable terms.
            share = 2 / _TILE
            rows.append((cos + sin, cos, (cos + sin) * share))
            rows.append((sin, sin - cos, cos * share))
            rows.append((cos, -cos - sin, sin * share))
    tile, kernel, output = (np.array(part, np.float32) for part in zip(*rows, strict=True))
    return tile, kernel[:, :taps], output[:, : _TILE + 1 - taps].T


def spectrum(kernel: Float[np.ndarray, "taps inputs outputs"]) -> Float[Array, "products inputs outputs"]:
    """The kernel as `convolve` takes it."""
    _, to_factors, _ = _transforms(len(kernel))
    # Moving it at once frees NumPy's copy before the next layer's is made.
    return jax.device_put(np.tensordot(to_factors, kernel, 1)).block_until_ready()


def convolve(
    x: Float[Array, "batch time inputs"],
    spectrum: Float[Array, "products inputs outputs"],
    taps: int,
    dilation: int,
    left: int,
) -> Float[Array, "batch time outputs"]:
    """Return as many steps as `x` has, with `left` zeros before the signal and as many as it takes after it."""
    to_factors, _, to_outputs = _transforms(taps)
    batch, steps, inputs = x.shape
    advance = len(to_outputs)  # The outputs that one tile gives.
    count = -(-steps // (advance * dilation))
    x = jnp.pad(x, ((0, 0), (left, (count + 1) * advance * dilation - steps - left), (0, 0)))
    # A dilation interleaves that many signals, each of which has its own tiles.
    blocks = x.reshape(batch, count + 1, advance, dilation * inputs).transpose(2, 0, 1, 3)
    tiles = jnp.concatenate([blocks[:, :, :-1], blocks[: taps - 1, :, 1:]])
    factors = (to_factors @ tiles.reshape(_TILE, -1)).reshape(len(spectrum), -1, inputs)
    y = to_outputs @ (factors @ spectrum).reshape(len(spectrum), -1)
    y = y.reshape(advance, batch, count, -1).transpose(1, 2, 0, 3)
    return y.reshape(batch, -1, spectrum.shape[-1])[:, :steps]
