"""The one convolution that every layer calls, in the form that each platform is fast at.

XLA's CPU backend is 30-100x slower on autodiff's own convolution layouts inside a scan, which is where
microbatches and pipeline stages run, so the CPU has gradients of its own.
Accelerators get the same sums in other shapes.
"""

from collections.abc import Callable
from functools import partial

import jax
from jaxtyping import Array, Float

from codec.nn.kernels import accelerator_forms, cpu_forms, cpu_gradients, platforms
from codec.nn.kernels.accelerator_forms import Form
from codec.nn.kernels.geometry import Geometry, nhwc

_FEW_STEPS = 16


def conv1d(
    x: Float[Array, "batch time inputs"],
    kernel: Float[Array, "taps inputs outputs"],
    stride: int = 1,
    dilation: int = 1,
    zeros: tuple[int, int] = (0, 0),
    streaming: bool = False,
) -> Float[Array, "batch steps outputs"]:
    """With a stride, the length, the kernel and the `zeros` that pad each end are multiples of it."""
    batch, _, inputs = x.shape
    x = x.reshape(batch, -1, stride * inputs)
    kernel = kernel.reshape(-1, stride * inputs, kernel.shape[-1])
    if len(kernel) == 1 and not any(zeros):
        return x @ kernel[0]
    steps = x.shape[1] - (len(kernel) - 1) * dilation
    geometry = Geometry(1, (1, dilation), ((0, 0), (zeros[0] // stride, zeros[1] // stride)))
    # On any platform, a convolution of a few steps would spend most of its time rearranging a large kernel.
    few_steps = streaming and batch * steps <= _FEW_STEPS and cpu_forms.is_large(kernel)
    convolve = cpu_forms.as_one_product if few_steps else conv2d
    return convolve(x[:, None], kernel[None], geometry)[:, 0]


def conv2d(
    x: Float[Array, "batch height width inputs"], kernel: Float[Array, "rows taps inputs outputs"], geometry: Geometry
) -> Float[Array, "batch out_height out_width outputs"]:
    convolve = _value if platforms.wants_plain_gradients() else _convolve
    return convolve(x, kernel, geometry, platforms.current_precision())


def _plain(x: Array, kernel: Array, geometry: Geometry) -> Array:
    return nhwc(x, kernel, (1, geometry.stride), geometry.padding, geometry.dilation)


def _forms(kernel: Array, geometry: Geometry) -> dict[str, Callable[[Array, Array], Array]]:
    """Each platform's form, as a function of the input and the kernel. Equal forms are one object, traced once."""
    forms: dict[str, Form] = {"cpu": _plain, "gpu": _plain, "tpu": _plain}
    if cpu_forms.is_large(kernel):
        forms["cpu"] = cpu_forms.as_one_product
    if platforms.forced() != "plain":
        if accelerator_forms.is_narrow(kernel, geometry):
            forms["gpu"] = forms["tpu"] = accelerator_forms.in_groups
        if geometry.dilation[0] > 1:
            forms["gpu"] = partial(accelerator_forms.without_dilated_rows, forms["gpu"])
    bound = {form: lambda x, kernel, form=form: form(x, kernel, geometry) for form in forms.values()}
    return {platform: bound[form] for platform, form in forms.items()}


def _value(x: Array, kernel: Array, geometry: Geometry, precision: str | None) -> Array:
    with jax.default_matmul_precision(precision):
        return platforms.choose(x, kernel, **_forms(kernel, geometry))


def _forward(x: Array, kernel: Array, geometry: Geometry, precision: str | None) -> tuple[Array, tuple[Array, Array]]:
    return _value(x, kernel, geometry, precision), (x, kernel)


def _backward(
    geometry: Geometry, precision: str | None, operands: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    def by_autodiff(form: Callable, x: Array, kernel: Array, cotangent: Array) -> tuple[Array, Array]:
        return jax.vjp(form, x, kernel)[1](cotangent)

    forms = _forms(operands[1], geometry)
    by_form = {form: partial(by_autodiff, form) for form in forms.values()}
    gradients: dict[str, Callable] = {platform: by_form[form] for platform, form in forms.items()}
    gradients["cpu"] = partial(cpu_gradients.gradients, geometry)
    with jax.default_matmul_precision(precision):
        return platforms.choose(*operands, cotangent, **gradients)


_convolve = jax.custom_vjp(_value, nondiff_argnums=(2, 3))
_convolve.defvjp(_forward, _backward)
