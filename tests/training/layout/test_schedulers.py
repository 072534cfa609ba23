"""Real launchers on this machine's loopback: SLURM running examples/train.slurm, and Open MPI."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from codec.files import read_rows
from codec.runs.folder import Run
from tests.support.paths import ROOT
from tests.support.processes import free_port
from tests.training.layout.test_processes import SMALL

pytestmark = pytest.mark.slow
ENVIRONMENT = os.environ | {
    "JAX_NUM_CPU_DEVICES": "1",
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
}


def needs(*programs):
    """CI installs them, so there a missing one is a failure."""
    if missing := [name for name in programs if not shutil.which(name)]:
        (pytest.fail if os.environ.get("CODEC_REQUIRE_SCHEDULERS") else pytest.skip)(f"needs {', '.join(missing)}")


def wait_for(condition, describe, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, describe()
        time.sleep(0.2)


@pytest.fixture
def slurm(tmp_path):
    """A cluster of one node, with its own config and ports, as this user. Gives a function that runs its commands.

    A requeued job waits until its credential has expired, so that is made short.
    """
    needs("slurmctld", "slurmd", "sbatch", "munged")
    user, host = getpass.getuser(), socket.gethostname().partition(".")[0]
    (tmp_path / "state").mkdir(), (tmp_path / "spool").mkdir()
    (tmp_path / "slurm.conf").write_text(
        f"""
        ClusterName=test
        SlurmctldHost={host}(127.0.0.1)
        SlurmctldPort={free_port()}
        SlurmdPort={free_port()}
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        SlurmUser={user}
        SlurmdUser={user}
        AuthInfo=socket={tmp_path}/m,cred_expire=10
        MpiDefault=none
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        SelectType=select/cons_tres
        SchedulerParameters=sched_interval=1
        SlurmdParameters=config_overrides
        StateSaveLocation={tmp_path}/state
        SlurmdSpoolDir={tmp_path}/spool
        SlurmctldPidFile={tmp_path}/slurmctld.pid
        SlurmdPidFile={tmp_path}/slurmd.pid
        NodeName={host} NodeAddr=127.0.0.1 CPUs=4
        PartitionName=all Nodes={host} Default=YES State=UP
    """.replace("        ", "")
    )
    environment = ENVIRONMENT | {"SLURM_CONF": str(tmp_path / "slurm.conf")}

    def command(*arguments):
        done = subprocess.run(list(map(str, arguments)), env=environment, cwd=tmp_path, capture_output=True, text=True)
        return (done.stdout + done.stderr).strip()

    with ExitStack() as stack:
        log = stack.enter_context((tmp_path / "daemons.log").open("w"))
        (tmp_path / "munge.key").write_bytes(os.urandom(128))
        (tmp_path / "munge.key").chmod(0o600)
        own = [f"--{kind}-file={tmp_path}/munge.{kind}" for kind in ("key", "pid", "seed")]
        for line in (
            ["munged", "-F", "--force", f"--socket={tmp_path}/m", *own],
            ["slurmctld", "-D"],
            ["slurmd", "-D"],
        ):
            daemon = stack.enter_context(subprocess.Popen(line, env=environment, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
            wait_for((tmp_path / "m").exists, (tmp_path / "daemons.log").read_text, 30)
        wait_for(lambda: command("sinfo", "-h", "-o", "%t") == "idle", (tmp_path / "daemons.log").read_text, 60)
        yield command
        # The daemons carry out the cancellation, so a job would go on training if they ended first.
        command("scancel", "--partition=all")
        wait_for(lambda: not command("squeue", "-h"), lambda: command("squeue"), 90)


def test_the_example_trains_under_slurm_and_requeues_itself_on_sigterm(slurm, tmp_path):
    # This machine has no GPUs to ask for. The rest of the script is as users get it.
    lines = (ROOT / "examples" / "train.slurm").read_text().splitlines(keepends=True)
    (tmp_path / "train.slurm").write_text("".join(line for line in lines if not line.startswith("#SBATCH --gpus")))
    sizes = "--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=2", "--output=job.log", "--parsable"
    settings = "train.steps=1000000", "train.checkpoint_every=100000", "train.log_every=1"
    job, run = slurm("sbatch", *sizes, "train.slurm", *SMALL, *settings, "--out", "run"), Run(tmp_path / "run")
    assert job.isdecimal(), job

    def output():
        log = tmp_path / "job.log"
        return log.read_text() if log.exists() else slurm("scontrol", "show", "job", job)

    wait_for(lambda: len(read_rows(run / "metrics.jsonl")) > 3, output)
    assert "2 data shards" in output() and "CPUs/Task=2" in slurm("scontrol", "show", "job", job)
    assert " CPUs=4 " in slurm("scontrol", "show", "step", f"{job}.0")
    slurm("scancel", "--signal=TERM", f"{job}.0")
    wait_for(lambda: slurm("squeue", "-h", "-j", job, "-o", "%T") == "PENDING", output)
    (saved,) = run.steps()
    assert f"Saved step {saved}" in output()
    wait_for(lambda: read_rows(run / "metrics.jsonl")[-1]["step"] > saved + 3, output)
    assert f"Resuming from step {saved}" in output()


def test_training_under_mpirun(tmp_path):
    mpirun = os.environ.get("MPIRUN", "mpirun")
    needs(mpirun)
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    loopback = {"OMPI_MCA_oob_tcp_if_include": "lo"}  # Open MPI 5 ignores this: run it in a network namespace.
    command = [mpirun, "-n", "2", "--oversubscribe", "codec", "train", *SMALL, "--out", tmp_path / "run"]
    done = subprocess.run(command, env=ENVIRONMENT | as_root | loopback, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0 and "2 data shards" in done.stdout, done.stdout + done.stderr
    assert Run(tmp_path / "run").steps() == [4, 8, 12] and "\x1b" not in done.stdout
