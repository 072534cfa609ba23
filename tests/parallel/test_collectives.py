import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import parallel
from parallel import ParallelError, new_group
from parallel.runtime.cluster import Cluster, detect
from tests.support import collective_cases


@pytest.mark.parametrize("group", collective_cases.GROUPS)
@pytest.mark.parametrize("check_vma", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_every_collective_matches_numpy(group, check_vma):
    collective_cases.check(group, check_vma)


def mapped(function):
    return jax.shard_map(
        function, mesh=jax.sharding.Mesh(jax.devices()[:4], ("data",)), in_specs=P("data"), out_specs=P("data")
    )


def test_gradients_flow_back_through_moved_values():
    moved = mapped(lambda x: parallel.broadcast(x, 1, new_group([1, 2, 3])))
    gradient = jax.jit(jax.grad(lambda x: moved(x) @ jnp.array([1.0, 10, 100, 1000])))(np.ones(4, np.float32))
    assert gradient.tolist() == [1, 1110, 0, 0]


def test_ranks_may_be_lists_or_numpy_integers():
    def calls(x):
        return (
            parallel.all_reduce(x, "sum", [3, 1]),
            parallel.broadcast(x, np.int64(2), np.array([0, 2])),
            parallel.send_recv(x, np.arange(3), np.arange(1, 4)),
        )

    results = jax.jit(mapped(calls))(np.array([1, 10, 100, 1000]))
    assert np.array(results).tolist() == [[1, 1010, 100, 1010], [100, 10, 100, 1000], [1, 1, 10, 100]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: parallel.all_reduce({"mask": x > 0}), "all_reduce (sum) of ['mask'], which is bool"),
        (lambda x: parallel.reduce([x.astype(int)], 0, "mean"), "reduce (mean) of [0], which is int32"),
        (lambda x: parallel.all_reduce(x * 1j, "max"), "(max) of the input, which is complex64"),
        (lambda x: parallel.all_reduce({"rng": jax.random.key(0)}, "min"), "(min) of ['rng'], which is key<fry>"),
        (lambda x: parallel.broadcast({"name": "text"}, 0), "broadcast of ['name']: a str is not a JAX array"),
        (lambda x: parallel.all_reduce(x, "median"), "no op 'median'"),
        (lambda x: parallel.scatter(x, 0), "float32[1]: the first axis needs one piece for each of 4"),
        (lambda x: parallel.broadcast(x, 0, new_group([1, 3])), "src=0 is not one of the group's ranks, [1, 3]"),
        (lambda x: parallel.all_gather(x, new_group([1, 4])), "rank 4, but the mesh has 4 devices"),
        (lambda x: parallel.all_gather(x, parallel.axis_group("model")), "no axis 'model'"),
        (lambda x: parallel.send_recv(x, [0, 1], [2, 2]), "as many distinct senders as receivers"),
        (lambda x: new_group([1, 1]), "distinct ranks"),
        (lambda x: parallel.all_reduce(x, "sum", []), "one or more distinct ranks from 0 up, not []"),
        (lambda x: parallel.all_reduce(x, "sum", parallel.Group(ranks=())), "one or more distinct ranks"),
        (lambda x: parallel.all_reduce(x, "sum", 0), "a list of ranks, not 0"),
        (lambda x: parallel.all_reduce(x, "sum", "data"), "use axis_group(name)"),
        (lambda x: parallel.all_reduce(x, "sum", [True, False]), "must be integers"),
        (lambda x: parallel.all_reduce(x, None), "no op None"),
        (lambda x: parallel.axis_group(None), "the name of one mesh axis"),
        (lambda x: parallel.broadcast(x, np.arange(2)), "src must be an integer"),
        (lambda x: parallel.broadcast(x, jax.lax.axis_index("data")), "known when tracing"),
    ],
)
def test_nonsense_is_refused_when_tracing(call, message):
    with pytest.raises(ParallelError, match=re.escape(message)):
        jax.eval_shape(mapped(call), np.ones(4, np.float32))


def test_a_collective_outside_shard_map_says_so():
    with pytest.raises(ParallelError, match="only inside shard_map"):
        parallel.all_reduce(1.0)


def test_wait_has_a_deadline():
    class Slow:
        def block_until_ready(self):
            time.sleep(2)

    with pytest.raises(ParallelError, match=r"not ready after 0\.05 s"):
        parallel.wait(Slow(), 0.05)


TORCHRUN = {"WORLD_SIZE": "4", "RANK": "3", "MASTER_ADDR": "head", "MASTER_PORT": "500"}
SLURM = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "5", "SLURM_STEP_NODELIST": "n[1-2]"}
OMPI = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}


@pytest.mark.parametrize(
    ("flags", "environment", "expected"),
    [
        ((), {"JAX_PLATFORMS": "cpu"}, None),
        (("host:1", 2, 1), SLURM, Cluster("flags", 2, 1, "host:1")),
        ((), TORCHRUN | SLURM, Cluster("torchrun", 4, 3, "head:500")),
        (
            (),
            TORCHRUN | {"TORCHELASTIC_USE_AGENT_STORE": "True", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1"},
            Cluster("torchrun", 4, 3, "head:501"),
        ),
        ((), SLURM, Cluster("slurm", 8, 5)),
        ((), SLURM | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}, None),
        ((), {"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "JAX_PLATFORMS": "cuda"}, None),
        (("host:1",), OMPI | SLURM, Cluster("ompi", 2, 1, "host:1")),
        ((), OMPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, Cluster("ompi", 2, 1, one_machine=True)),
        ((), OMPI | {"JAX_COORDINATOR_ADDRESS": "host:2"}, Cluster("ompi", 2, 1, "host:2")),
        ((), {"TPU_WORKER_HOSTNAMES": "a,b"}, Cluster("tpu")),
        ((), {"TPU_WORKER_HOSTNAMES": "localhost"}, None),
    ],
)
def test_launchers_are_detected(flags, environment, expected):
    assert detect(*flags, environment=environment) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("host:1",), "go together"),
        (("host:1", 2, 2), "numbered from 0"),
        (("host", 2, 0), "HOST:PORT"),
        (("host:99999", 2, 0), "1 to 65535"),
    ],
)
def test_wrong_flags_are_refused(flags, message):
    with pytest.raises(ParallelError, match=message):
        detect(*flags, environment={})
