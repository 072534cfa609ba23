"""`model.module` under JAX's transformations, and what a model makes of unusual arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import codec
from tests.support.cases import ARCHITECTURES, LIKE_48KHZ, assert_close, random_model, real_audio, relative_error

CONFIG = ARCHITECTURES["causal"]


@pytest.fixture(scope="module")
def model():
    return random_model(CONFIG)


def test_latents_have_a_forward_and_a_backward_derivative_that_agree(model):
    audio = jnp.asarray(real_audio(CONFIG, 100).mT)

    def latents(audio):
        return model.module.apply(model.variables, audio, method="latents")

    values, forward = jax.jit(lambda x: jax.jvp(latents, (x,), (x[:, ::-1],)))(audio)
    backward = jax.jit(jax.grad(lambda x: jnp.vdot(latents(x), values)))(audio)
    assert relative_error(values[0].T, model.latents(audio[0].T)) < 1e-5
    assert jnp.vdot(forward, values) == pytest.approx(float(jnp.vdot(backward, audio[:, ::-1])), rel=1e-3)
    assert jax.eval_shape(lambda x: jax.jvp(lambda y: model.module.apply(model.variables, y), (x,), (x,)), audio)


@pytest.mark.slow
def test_a_batch_on_explicit_axes_gives_the_same_audio_codes_and_gradients(model):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))
    audio = real_audio(CONFIG, 100, 4).mT
    sharded = jax.device_put(audio, NamedSharding(mesh, PartitionSpec("data")))

    def everything(variables, audio):
        def loss(params):
            return jnp.square(model.module.apply(variables | {"params": params}, audio) - audio).mean()

        codes, _ = model.module.apply(variables, audio, 6.4, method="encode")
        return model.module.apply(variables, codes, method="decode"), jax.grad(loss)(variables["params"])

    assert jax.jit(model.module.apply)(model.variables, sharded).sharding.spec[0] == "data"
    expected = jax.jit(everything)(model.variables, audio)
    with jax.set_mesh(mesh):
        # Weight norm leaves a kernel of one input with no gradient but rounding, 1e-7. All others are above 0.1.
        assert_close(jax.jit(everything)(model.variables, sharded), expected, 1e-4, floor=1e-2)


def test_metas_list_of_codes_and_scales_decodes(model):
    codes = np.arange(24).reshape(1, 2, 12) % 16
    np.testing.assert_array_equal(model.decode([(codes, None)]), model.decode(codes))


@pytest.mark.slow
@pytest.mark.parametrize("length", [30_080, 48_000, 60_160, 95_040])
def test_metas_segments_decode(length):
    model = random_model(LIKE_48KHZ)
    encoded = model.encode(real_audio(LIKE_48KHZ, length, 2))
    pieces = np.split(encoded.codes, range(150, encoded.codes.shape[-1], 150), axis=-1)
    heard = model.decode([(codes, encoded.scales[:, [index]]) for index, codes in enumerate(pieces)])
    np.testing.assert_array_equal(heard[..., :length], model.decode(encoded))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.decode([[1, 2, 3], [1, 2]]), "rows of one length"),
        (lambda model: model.encode([[0.1, 0.2], [0.1]]), "rows of one length"),
        (lambda model: model.encode(np.zeros((1, 50)), bandwidth="6.4"), "must be a number"),
        (lambda model: model.encoder_stream().step(None, np.zeros((1, 800), np.int16)), "floating-point audio"),
        (lambda model: model.decoder_stream().step(None, np.zeros((2, 80), np.float32)), "integer codes"),
    ],
)
def test_a_wrong_argument_is_named(model, call, message):
    with pytest.raises(codec.CodecError, match=message):
        call(model)


def test_save_does_not_replace_a_folder_of_other_things(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(codec.CodecError):
        model.save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
