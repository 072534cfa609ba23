"""Which GPUs each process takes under each launcher. The driver is a script, and JAX's joining a stand-in."""

import json
from collections import Counter

import jax
import pytest

from parallel import ParallelError
from parallel.runtime import cluster, gpus, host

GPUS = 4


def slurm(index, count):
    return {"SLURM_STEP_NUM_TASKS": count, "SLURM_PROCID": index, "SLURM_STEP_NODELIST": "n[0-1]"}


def torchrun(index, count):
    return {"WORLD_SIZE": count, "RANK": index, "MASTER_ADDR": "n0", "MASTER_PORT": 500}


def open_mpi_5(index, count):
    return {"OMPI_COMM_WORLD_SIZE": count, "OMPI_COMM_WORLD_RANK": index, "OMPI_COMM_WORLD_LOCAL_RANK": 0}


def open_mpi_4(index, count):
    return open_mpi_5(index, count) | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://10.0.0.1:1"}


def flags(index, count):
    return {}


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Joins each process of two nodes in turn, and returns the physical GPUs that each ends up with."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpus, "supported", lambda: True)
    monkeypatch.setattr(cluster, "_use_equal_threads", lambda _: None)
    monkeypatch.setattr(cluster, "_check_port_is_free", lambda *_: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: None)
    monkeypatch.setattr(jax.config, "update", (settings := {}).__setitem__)

    def become(patch, node, allowed, variables):
        lines = "".join(f"echo 'GPU {n}: a card (UUID: GPU-{node}-{gpu})'\n" for n, gpu in enumerate(allowed))
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{lines}")
        (tmp_path / "nvidia-smi").chmod(0o700)
        for key, value in variables.items():
            patch.setenv(key, str(value))

    def run(launcher, per_node, confine=lambda local: (range(GPUS), {}), cyclic=False):
        count, places, views, taken = 2 * per_node, [], [], []
        for index in range(count):
            node, local = divmod(index, 2)[::-1] if cyclic else divmod(index, per_node)
            allowed, variables = confine(local)
            places.append((node, allowed, launcher(index, count) | variables))
            with monkeypatch.context() as patch:
                become(patch, *places[-1])
                views.append(json.loads(json.dumps(gpus.view())))
        for index, (node, allowed, variables) in enumerate(places):
            with monkeypatch.context() as patch:
                become(patch, node, allowed, variables)
                patch.setattr(host, "exchange", lambda *_: views)
                patch.setattr(host, "process_id", lambda index=index: index)
                settings.clear()
                cluster.join(cluster.detect(*(("n0:1", count, index) if launcher is flags else ())), 1)
            visible = str(variables.get("CUDA_VISIBLE_DEVICES", ""))
            seen = [allowed[int(number)] for number in visible.split(",")] if visible else list(allowed)
            chosen = settings.get("jax_cuda_visible_devices", "all")
            taken.append(
                [(node, gpu) for gpu in (seen if chosen == "all" else [seen[int(n)] for n in chosen.split(",")])]
            )
        return taken

    return run


def assert_each_gpu_has_one_process(taken):
    assert Counter(gpu for own in taken for gpu in own) == {(node, gpu): 1 for node in (0, 1) for gpu in range(GPUS)}
    assert len(set(map(len, taken))) == 1


@pytest.mark.parametrize("per_node", [GPUS, 2, 1])
@pytest.mark.parametrize("launcher", [slurm, torchrun, open_mpi_4, open_mpi_5, flags])
def test_processes_that_see_all_gpus_divide_them(launch, launcher, per_node):
    assert_each_gpu_has_one_process(launch(launcher, per_node))


def test_gpus_per_node_shows_a_task_all_of_the_jobs_and_it_takes_one(launch):
    everything = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(GPUS)))}
    assert_each_gpu_has_one_process(launch(slurm, GPUS, lambda _: (range(GPUS), everything)))


def test_ranks_may_go_round_the_nodes(launch):
    assert_each_gpu_has_one_process(launch(open_mpi_5, GPUS, cyclic=True))


@pytest.mark.parametrize(
    ("per_node", "confine"),
    [
        (GPUS, lambda local: ([local], {"CUDA_VISIBLE_DEVICES": 0})),
        (GPUS, lambda local: (range(GPUS), {"CUDA_VISIBLE_DEVICES": local})),
        (2, lambda local: ([2 * local, 2 * local + 1], {"CUDA_VISIBLE_DEVICES": "0,1"})),
    ],
    ids=["one in a cgroup", "one by variable", "two in a cgroup"],
)
def test_gpus_per_task_leaves_each_task_its_own(launch, per_node, confine):
    assert_each_gpu_has_one_process(launch(slurm, per_node, confine))


def test_a_users_own_choice_is_left_to_jax_and_an_uneven_split_is_refused(launch):
    assert len(launch(flags, 3, lambda local: (range(GPUS), {"JAX_LOCAL_DEVICE_IDS": local}))[0]) == GPUS
    with pytest.raises(ParallelError, match="3 processes on one machine see the same 4 GPUs"):
        launch(flags, 3)


def test_without_the_drivers_list_a_single_gpu_is_taken_for_the_tasks_own(monkeypatch):
    monkeypatch.setattr(gpus, "listed", lambda: None)
    one, two = (gpus.view({"CUDA_VISIBLE_DEVICES": visible}) for visible in ("0", "0,1"))
    assert gpus.share([one, one], 1) is None and gpus.share([two, two], 1) == [1]
    assert gpus.view({"CUDA_VISIBLE_DEVICES": "-1"}).names == []
