"""`parallel.Pipeline` on a model that is not ours: DistilGPT2's real weights, against transformers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers

from parallel import Output, Pipeline, block, make_mesh

pytestmark = pytest.mark.reference

RELEASED = "distilbert/distilgpt2"
TEXT = (
    "A pipeline cuts a network into stages and gives each stage to one device. Small batches then follow one another "
    "through the stages, forward and back, so that few devices wait. The gradients must be the same as on one device."
)
EXAMPLES, LENGTH = 4, 10


@pytest.fixture(scope="module")
def theirs():
    """The model with its gradients, the tokens, and the loss."""
    try:
        model = transformers.GPT2LMHeadModel.from_pretrained(RELEASED, dtype=torch.float32).eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained(RELEASED)
    except OSError as error:
        pytest.skip(f"The Hugging Face hub did not give {RELEASED}: {error}")
    tokens = torch.tensor(tokenizer(TEXT).input_ids[: EXAMPLES * LENGTH]).reshape(EXAMPLES, LENGTH)
    output = model(tokens, labels=tokens)
    # The same loss again, since the rounding of PyTorch's float32 softmax alone puts its gradients off by 7e-4.
    torch.nn.functional.cross_entropy(output.logits[:, :-1].double().flatten(0, 1), tokens[:, 1:].flatten()).backward()
    return model, tokens.numpy().astype(np.int32), output.loss.item()


def dense(params, name, x):
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


def norm(params, name, x):
    return jax.nn.standardize(x, epsilon=1e-5) * params[f"{name}.weight"] + params[f"{name}.bias"]


def embed(params, tokens, context):
    return params["wte.weight"][tokens] + params["wpe.weight"][:LENGTH]


def layer(heads, params, x, context):
    joined = dense(params, "attn.c_attn", norm(params, "ln_1", x)).reshape(*x.shape[:2], 3 * heads, -1)
    attended = jax.nn.dot_product_attention(*jnp.split(joined, 3, axis=2), is_causal=True)
    x += dense(params, "attn.c_proj", attended.reshape(x.shape))
    return x + dense(params, "mlp.c_proj", jax.nn.gelu(dense(params, "mlp.c_fc", norm(params, "ln_2", x))))


def head(params, x, context):
    logits = norm(params, "ln_f", x[:, :-1]) @ params["wte.weight"].T
    return Output(None, optax.softmax_cross_entropy_with_integer_labels(logits, context.batch[:, 1:]).mean())


def by_block(model, read):
    """`read` of each parameter, by block. The first and the last block each get the tied embedding."""
    named = dict(model.transformer.named_parameters())
    blocks = {
        "embed": {name: named[name] for name in ("wte.weight", "wpe.weight")},
        **{f"layer_{index}": dict(each.named_parameters()) for index, each in enumerate(model.transformer.h)},
        "head": {name: named[name] for name in ("wte.weight", "ln_f.weight", "ln_f.bias")},
    }
    return jax.tree.map(read, blocks)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "interleaved"])
def test_three_stages_give_the_loss_and_gradients_of_transformers(theirs, schedule):
    model, tokens, expected_loss = theirs
    params = by_block(model, lambda weight: weight.detach().numpy())
    layers = [block(f"layer_{index}", partial(layer, model.config.n_head)) for index in range(model.config.n_layer)]
    blocks = [block("embed", embed), *layers, block("head", head)]
    pipeline = Pipeline(blocks, make_mesh(1, 3), params, tokens, microbatches=EXAMPLES, schedule=schedule)
    assert len(pipeline.plan.chunks) == (6 if schedule == "interleaved" else 3)

    loss, placed, _ = jax.jit(lambda params: pipeline(pipeline.place(params), tokens))(params)
    grads = {}  # Read stage by stage, since `gather` would make three copies of them all.
    for stage, shard in enumerate(placed["float32"].addressable_shards):
        grads |= pipeline.weights.unpack(stage, {"float32": np.asarray(shard.data)})
    grads["embed"]["wte.weight"] = grads["head"]["wte.weight"] = (
        grads["embed"]["wte.weight"] + grads["head"]["wte.weight"]
    )
    expected = by_block(model, lambda weight: weight.grad.numpy())
    errors = jax.tree.map(lambda ours, theirs: np.abs(ours - theirs).max() / np.abs(theirs).max(), grads, expected)
    print(f"{schedule}: loss {loss:.6f} against {expected_loss:.6f}, gradients to {max(jax.tree.leaves(errors)):.1e}")
    assert float(loss) == pytest.approx(expected_loss, abs=1e-4)
    assert np.max(jax.tree.leaves(errors)) < 1e-4
