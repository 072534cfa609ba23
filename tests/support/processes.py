"""Real processes on loopback. `python -m tests.support.processes ROLE ...` is what each of them runs."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.paths import ROOT


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Process:
    def __init__(self, arguments, log, environment):
        self.log = log
        with log.open("w") as file:
            command = [sys.executable, "-m", "tests.support.processes", *map(str, arguments)]
            self.popen = subprocess.Popen(command, stdout=file, stderr=file, env=environment, cwd=ROOT)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def finish(self, seconds=400):
        return self.popen.wait(seconds)


@contextmanager
def started(folder, commands, count=None, devices=1, variables=None):
    """A process for each command, told about the others through torchrun's variables unless `variables` are given."""
    count, port, processes = count or len(commands), free_port(), []
    try:
        for index, command in enumerate(commands):
            launcher = {"WORLD_SIZE": count, "RANK": index, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            own = (variables[index] if variables else launcher) | {
                "JAX_NUM_CPU_DEVICES": devices,
                "JAX_PLATFORMS": "cpu",
            }
            environment = os.environ | {key: str(value) for key, value in own.items()}
            processes.append(Process(command, folder / f"{port}-{index}.log", environment))
        yield processes
    finally:
        for process in processes:
            process.popen.kill()
            process.popen.wait()


def _inject(fault, at):
    """Go wrong while asking for the batch of step `at`."""
    from codec.data.clips import ClipSampler

    batches = ClipSampler.batches

    def failing(steps, iterator):
        for step in steps:
            if step == at:
                # Checkpoints are written in the background, and the tests count on the one before the fault.
                while not (Path(sys.argv[sys.argv.index("--out") + 1]) / "model").exists():
                    time.sleep(0.02)
                print(f"fault at {time.time()}", flush=True)
                if fault == "raises":
                    raise RuntimeError("the loader broke")
                time.sleep(3600) if fault == "stuck" else os.kill(os.getpid(), getattr(signal, fault))
            yield next(iterator)

    @contextmanager
    def patched(self, steps, *rest):
        with batches(self, steps, *rest) as iterator:
            yield failing(steps, iterator)

    ClipSampler.batches = patched


def _validate_for_ever(step):
    """As on an accelerator, where the steps wait for the networks."""
    from codec.training import validation, validator

    validate = validation.validate

    def endless(model, occasion):
        if occasion.step == step:
            print("validating for ever", flush=True)
        while occasion.step == step:
            occasion.check_stop()
            time.sleep(0.02)
        return validate(model, occasion)

    validation.validate, validator.is_accelerated = endless, lambda: True


def _swap_process_indices():
    """As on a TPU pod, where the devices number the processes otherwise than the launcher does."""
    import jax

    from parallel.runtime import host, job

    join = job.join

    def swapping(*arguments):
        join(*arguments)
        state = host.global_state
        own, state.process_id = state.process_id, 1 - state.process_id
        jax.devices()
        state.process_id = own
        print(f"process {own} has index {jax.process_index()}", flush=True)

    job.join = swapping


def _collectives():
    import jax

    import parallel
    from tests.support import collective_cases

    for name in collective_cases.GROUPS:
        collective_cases.check(name)
    parallel.barrier()
    if jax.process_index() == 0:
        try:
            parallel.barrier(1)
        except parallel.ParallelError as error:
            print(error)
    else:
        time.sleep(3)


def _layouts(expected, *layouts):
    import pickle

    import jax

    import parallel
    from tests.support import layouts as comparison

    known = pickle.loads(Path(expected).read_bytes())
    comparison.on_one_device, comparison._initial = known.__getitem__, lambda: known["initial"]
    for overrides in layouts:
        step = comparison.step_for(comparison.config_for(*overrides.split(",")))
        with jax.enable_x64(step.config.train.precision == "float64"):
            step.compile()
        parallel.barrier()
        comparison.assert_same_as_one_device(step)
        print(f"agrees: {overrides}")


def _recipe(*arguments):
    from tests.training.layout import test_recipe_layouts

    test_recipe_layouts.main(*arguments)


if __name__ == "__main__":
    role, *rest = sys.argv[1:]
    if role in ("collectives", "layouts", "recipe"):
        from parallel.runtime import cluster

        cluster.join(cluster.detect(), 600)
        {"collectives": _collectives, "layouts": _layouts, "recipe": _recipe}[role](*rest)
    elif role == "tokenize":
        from tests.tokens import test_token_processes

        test_token_processes.main(*rest)
    else:
        from codec.cli import main

        if "@" in role:
            _inject(role.partition("@")[0], int(role.partition("@")[2]))
        if role == "validating":
            _validate_for_ever(4)
        if role == "pinned":
            os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        if role == "swapped":
            _swap_process_indices()
        main([role if role in ("train-lm", "doctor") else "train", *rest])
