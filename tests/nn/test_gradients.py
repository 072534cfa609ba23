"""The hand-written gradients are autodiff's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from codec.discriminators.stft import StftDiscriminator
from codec.losses import adversarial
from codec.nn import lstm
from codec.nn.kernels import activation, convolution, cpu_convolution, lstm_cell, platforms, recurrence
from codec.nn.kernels.geometry import Geometry, xla_convolution
from codec.nn.snake import SnakeConv
from tests.support.cases import assert_close


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("width", "taps", "geometry"),
    [
        (65, 9, Geometry(2, (4, 1), ((4, 4), (4, 4)))),
        (64, 9, Geometry(2, (1, 1), ((1, 1), (4, 4)))),
        (3, 9, Geometry(2, (2, 1), ((2, 2), (4, 4)))),
        (14, 4, Geometry(3, (1, 1), ((0, 0), (1, 0)))),
        (15, 3, Geometry(1, (1, 3))),
    ],
)
@pytest.mark.parametrize(("rows", "outputs"), [(3, 4), (3, 33), (1, 4)])
def test_convolution(width, taps, geometry, rows, outputs, monkeypatch):
    if rows == 1:
        geometry = geometry._replace(padding=((0, 0), geometry.padding[1]))

    def gradients(function):
        return jax.jit(jax.grad(lambda *operands: jnp.sin(function(*operands, geometry)).sum(), (0, 1)))(
            normal(2, 5, width, 3), 0.2 * normal(rows, taps, 3, outputs)
        )

    expected = gradients(xla_convolution)
    assert_close(gradients(convolution.conv2d), expected, 1e-5)
    for platform in ("gpu", "tpu")[: 1 + (outputs == 4)]:
        with platforms.forcing(platform):
            assert_close(gradients(convolution.conv2d), expected, 1e-5)
    if outputs == 4:
        monkeypatch.setattr(cpu_convolution, "_LARGE_KERNEL", 0)
        assert_close(gradients(convolution.conv2d), expected, 1e-5)


@pytest.mark.parametrize(("inputs", "convolutions"), [(1024, 2), (1025, 0)])
def test_a_large_kernel_is_a_matrix_product_on_a_cpu(inputs, convolutions):
    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((1, 40, inputs), (2, inputs, 512)))
    both_ways = jax.jit(jax.value_and_grad(lambda x, kernel: convolution.conv1d(x, kernel).sum(), (0, 1)))
    assert both_ways.lower(*shapes).as_text().count("stablehlo.convolution") == convolutions


@pytest.mark.parametrize("rows", [1, 8])
def test_the_product_in_a_recurrent_loop(rows):
    x, kernel, offset = normal(rows, 3), normal(3, 12), normal(rows, 12)
    total = jax.jit(lambda kernel: recurrence.product_with(kernel, rows, None)(x, offset))(kernel)
    assert_close(total, x @ kernel + offset, 1e-6)


def test_elu_keeps_its_digits_near_zero():
    x = np.concatenate([-np.geomspace(1e-12, 80, 2000), [0, 1e-9, 3, 200]]).astype(np.float32)
    exact = np.minimum(x.astype(float), 0)
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(activation.elu)))(x)
    np.testing.assert_allclose(value, np.maximum(x, 0) + np.expm1(exact), rtol=2e-6)
    np.testing.assert_allclose(slope, np.exp(exact), atol=2e-7)


def test_convolution_gradients_keep_the_layout_that_is_fast_inside_a_scan():
    gradient = jax.grad(lambda x, k: convolution.conv2d(x, k, Geometry(2, (1, 1), ((1, 1), (4, 4)))).sum(), (0, 1))
    lines = jax.jit(gradient).lower(normal(2, 5, 17, 3), normal(3, 9, 3, 4)).compile().as_text().splitlines()
    windows = [line for line in lines if " convolution(" in line]
    assert len(windows) == 2
    assert all("b01f_01io->b01f" in line and "lhs_dilate" not in line and "reversal" not in line for line in windows)


@pytest.mark.parametrize(("platform", "steps"), [("cpu", 6), ("cpu", 7), ("gpu", 6), ("gpu", 7)])
def test_lstm(platform, steps, monkeypatch):
    def gradients(function):
        def loss(*operands):
            hidden, cell = function(*operands, None)
            return jnp.sin(hidden).sum() + cell.sum()

        return jax.jit(jax.grad(loss, (0, 1, 2)))(normal(3, 12), (normal(2, 3), -normal(2, 3)), normal(steps, 2, 12))

    monkeypatch.setattr(lstm_cell, "_TURN_LENGTHS", [3])
    with platforms.forcing(platform):
        assert_close(gradients(lstm_cell._states), gradients(lstm_cell._states.fun), 1e-5)


def value_and_gradients(platform, module, x, loss=lambda apply, x: jnp.sin(apply(x)).sum()):
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)
    leaves, structure = jax.tree.flatten(shapes)
    rng = np.random.default_rng(0)
    variables = structure.unflatten([rng.uniform(-1, 1, leaf.shape).astype(np.float32) for leaf in leaves])
    both = jax.value_and_grad(lambda variables, x: loss(lambda x: module.apply(variables, x), x), (0, 1))
    with platforms.forcing(platform):
        return jax.jit(both)(variables, x)


def test_two_lstm_layers_as_a_wavefront(monkeypatch):
    monkeypatch.setattr(lstm_cell, "_TURN_LENGTHS", [3])
    module, x = lstm.LSTM(layers=2), normal(2, 5, 3)
    expected = value_and_gradients("cpu", module, x)
    monkeypatch.setattr(lstm.LSTM, "_runs_as_wavefront", lambda *_: True)
    assert_close(value_and_gradients("gpu", module, x), expected, 1e-5)


def test_a_dilated_snake_convolution_that_computes_its_sines_again():
    module, x = SnakeConv(4, 7, dilation=3), normal(2, 20, 3)
    assert_close(value_and_gradients("gpu", module, x), value_and_gradients("cpu", module, x), 1e-5)


def test_rearranged_feature_maps_give_the_same_losses():
    def loss(score, audio):
        fake, real = score(audio), score(audio[::-1])
        return adversarial.feature(fake[1], real[1]) + adversarial.least_squares(fake[0], real[0])

    module, audio = StftDiscriminator(window=256, filters=2), normal(2, 650, 1)
    assert_close(value_and_gradients("gpu", module, audio, loss), value_and_gradients("cpu", module, audio, loss), 1e-4)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_leaky_relu(platform):
    x = np.array([-2.0, 0, 3])
    with platforms.forcing(platform):
        values, slopes = jax.vmap(jax.value_and_grad(lambda x: activation.leaky_relu(x, 0.25)))(x)
    assert values.tolist() == [-0.5, 0, 3] and slopes.tolist() == [0.25, 0.25, 1]
