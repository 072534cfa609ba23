"""Every collective beside what NumPy says it should give, on four devices. One process or two can run this."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import parallel
from parallel.mesh import put

DTYPES = ["bool", "int8", "uint32", "float16", "bfloat16", "float32", "complex64", "key"]
GROUPS = {
    # Each with its lines of global ranks, on a 2 x 2 mesh.
    "world": (None, [[0, 1, 2, 3]]),
    "one member": (parallel.new_group([2]), [[2]]),
    "three, unsorted and apart": (parallel.new_group([3, 0, 2]), [[0, 2, 3]]),
    "first axis": (parallel.axis_group("data"), [[0, 2], [1, 3]]),
}
REDUCTIONS = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min, "product": np.prod}
REFUSED = {
    "key": set(REDUCTIONS),
    "bool": {"sum", "mean", "product"},
    "int8": {"mean"},
    "uint32": {"mean"},
    "complex64": {"max", "min"},
}


def any_bits(name, members):
    """[ranks, members, 6] of random bits: NaN payloads and denormals, after a column of negative zeros."""
    dtype = jnp.dtype("uint32" if name == "key" else name)
    values = (
        np.random.default_rng(0)
        .integers(2 if name == "bool" else 256, size=(4, members, 6 * dtype.itemsize), dtype=np.uint8)
        .view(dtype)
    )
    if jnp.issubdtype(dtype, jnp.inexact):
        values[..., 0] = -0.0
        values.view(np.uint8)[..., 2 * dtype.itemsize - 2 : 2 * dtype.itemsize] = 0x81, 0xFF
    return values.reshape(4, members, 3, 2)


def small_numbers(name, members):
    """Few enough bits for every reduction to be exact. Rank 1 has a NaN in one column, and rank 2 in another."""
    values = np.random.default_rng(1).choice([-3, 0, 3, 6], size=(4, members, 6))
    values = (values > 0 if name == "bool" else values + 3j * values[::-1] if name == "complex64" else values).astype(
        jnp.dtype(name)
    )
    if jnp.issubdtype(values.dtype, jnp.floating):
        values[1, :, 0] = values[2, :, 1] = np.nan
    return values


def _moved(x, lines):
    out = {"broadcast": x.copy(), "send_recv": x.copy(), "all_to_all": x.copy(), "scatter": x[:, 0].copy()}
    out["all_gather"] = np.repeat(x[:, None], len(lines[0]), axis=1)
    for line in lines:
        out["broadcast"][line], out["scatter"][line], out["all_gather"][line] = x[line[-1]], x[line[-1]], x[line]
        out["send_recv"][line[0]], out["all_to_all"][line] = x[line[-1]], x[line].swapaxes(0, 1)
    return out


def _reduced(x, lines, op):
    out = {"all_reduce": x.copy(), "reduce": x.copy(), "reduce_scatter": x[:, 0].copy()}
    for line in lines:
        total = REDUCTIONS[op](
            x[line].astype(np.float32 if x.dtype.name.endswith("float16") else x.dtype), axis=0
        ).astype(x.dtype)
        out["all_reduce"][line] = out["reduce"][line[-1]] = out["reduce_scatter"][line] = total
    return out


def check(name, check_vma=True):
    group, lines = GROUPS[name]
    first, last = (0, 1) if "axis" in name else (lines[0][0], lines[0][-1])
    moves = {
        "broadcast": partial(parallel.broadcast, src=last),
        "scatter": partial(parallel.scatter, src=last),
        "send_recv": partial(parallel.send_recv, src=last, dst=first),
        "all_gather": parallel.all_gather,
        "all_to_all": parallel.all_to_all,
    }
    reductions = {
        "all_reduce": parallel.all_reduce,
        "reduce": partial(parallel.reduce, dst=last),
        "reduce_scatter": parallel.reduce_scatter,
    }
    bits = {dtype: any_bits(dtype, len(lines[0])) for dtype in DTYPES}
    numbers = {
        op: {d: small_numbers(d, len(lines[0])) for d in DTYPES if op not in REFUSED.get(d, ())} for op in REDUCTIONS
    }

    def on_device(given):
        bits, numbers = jax.tree.map(lambda x: x[0], given)
        bits["key"] = jax.random.wrap_key_data(bits["key"])
        moved = {call: move(bits, group=group) for call, move in moves.items()}
        moved = {call: tree | {"key": jax.random.key_data(tree["key"])} for call, tree in moved.items()}
        reduced = {
            op: {call: f(tree, op=op, group=group) for call, f in reductions.items()} for op, tree in numbers.items()
        }
        return jax.tree.map(lambda x: x[None], (moved, reduced))

    mesh, spec = parallel.make_mesh(2, 2), P(("data", "stage"))
    run = jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma))
    given = put((bits, numbers), NamedSharding(mesh, spec))
    compiled = run.lower(given).compile()
    parallel.barrier()
    moved, reduced = parallel.wait(compiled(given))
    for dtype, x in bits.items():
        for call, expected in _moved(x, lines).items():
            for shard in moved[call][dtype].addressable_shards:
                assert np.asarray(shard.data).tobytes() == expected[shard.index].tobytes(), (call, dtype)
    for op, tree in numbers.items():
        for dtype, x in tree.items():
            for call, expected in _reduced(x, lines, op).items():
                for shard in reduced[op][call][dtype].addressable_shards:
                    assert shard.data.dtype == x.dtype
                    actual, wanted = (np.asarray(v).astype(complex) for v in (shard.data, expected[shard.index]))
                    np.testing.assert_allclose(actual, wanted, rtol=2e-7, err_msg=f"{call} {op} {dtype}")
