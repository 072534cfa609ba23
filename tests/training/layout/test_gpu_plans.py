"""`codec train --dry-run --gpu` compiles with the GPU's own compiler, and counts the program's kernels."""

import re
import subprocess
import sys
from importlib import metadata

import pytest

from codec.training.layout import census

HLO = """HloModule step

%add (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  ROOT %sum = f32[] add(%a, %a)
}

%turn (carry: (bf16[10,100])) -> (bf16[10,100]) {
  %carry = (bf16[10,100]{1,0}) parameter(0)
  %rows = bf16[10,100]{1,0} get-tuple-element(%carry), index=0
  %dynamic_slice_fusion = bf16[1,100]{1,0} fusion(%rows), kind=kLoop, calls=%add
  ROOT %next = (bf16[10,100]{1,0}) tuple(%rows)
}

%skipped (x: f32[1000]) -> f32[1000] {
  %x.1 = f32[1000]{0} parameter(0)
  ROOT %copy = f32[1000]{0} copy(%x.1)
}

%taken (x: f32[1000]) -> pred[1000] {
  %x.2 = f32[1000]{0} parameter(0)
  ROOT %loop_compare_fusion = pred[1000]{0} fusion(%x.2), kind=kLoop, calls=%add
}

ENTRY %main (x: f32[1000]) -> f32[1000] {
  %x = f32[1000]{0} parameter(0)
  %loop = (bf16[10,100]{1,0}) while(%x), condition=%add, body=%turn, backend_config={"known_trip_count":{"n":"10"}}
  %choice = pred[1000]{0} conditional(%x), branch_computations={%skipped, %taken}
  %small = (f32[500]{0}, u8[9999]{0}) custom-call(%x), window={size=3x9}, custom_call_target="__cudnn$convForward"
  ROOT %large = (f32[5]{0}, u8[0]{0}) custom-call(%x), window={size=1x996}, custom_call_target="__cudnn$convForward"
}
"""
needs_the_compiler = pytest.mark.skipif(
    not any(plugin.name.startswith("xla_cuda") for plugin in metadata.entry_points(group="jax_plugins")),
    reason="needs the cuda12 or cuda13 extra",
)


def test_a_census_counts_each_turn_of_a_loop_and_the_true_branch():
    slices, compare, convolutions = 10 * 2 * 200, 4000 + 1000, (4000 + 2000) + (4000 + 20)
    assert census.take(HLO) == (13, slices + compare + convolutions, convolutions, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu", "h100"], "--gpu goes with --dry-run"),
        (["--dry-run", "--gpu", "h100", "--tpu", "v5e:2x2"], "Leave out --gpu or --tpu"),
        (["--dry-run", "--gpu", "rtx4090:2"], "Write a100 or h100 and their number"),
        (["--dry-run", "--gpu", "h100:0"], "such as h100:8"),
        (["--dry-run", "--gpu", "h100:12"], "a multiple of 8"),
        (["--dry-run", "--gpu", "h100:8"], 'pip install "jax[cuda12]"'),
    ],
)
def test_mistakes_are_named(refused, monkeypatch, arguments, message):
    monkeypatch.setattr(metadata, "entry_points", lambda group: [])
    monkeypatch.setattr("parallel.runtime.topology.compile_without_a_gpu", lambda: None)
    assert message in refused("train", "tiny", *arguments)


def dry_run(folder, *arguments):
    command = [sys.executable, "-m", "codec", "train", *arguments, "--dry-run", "--gpu", "h100:8"]
    return subprocess.check_output(command, cwd=folder, text=True)


@pytest.mark.slow
@needs_the_compiler
def test_the_24khz_step_fits_eight_h100s_with_every_gradient_recognised(tmp_path):
    output = dry_run(tmp_path, "encodec_24khz", "train.batch_size=256")
    assert "train in bfloat16" in output and "8 data shards x 1 stage x 1 microbatch on 8 of 8 NVIDIA H100" in output
    assert re.search(r"launches [\d,]+ kernels.*oversized convolutions: 0\.", output) and "That fits" in output


@pytest.mark.slow
@needs_the_compiler
def test_a_pipeline_compiles_for_gpus(tmp_path):
    output = dry_run(tmp_path, "tiny", "mesh.stages=4", "discriminator.start_step=1")
    assert "2 data shards x 4 stages" in output and "That fits" in output and "launches" not in output
