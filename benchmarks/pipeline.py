"""How evenly the 24 kHz step is cut, how long its devices wait, and how temporary memory grows with microbatches.

JAX_NUM_CPU_DEVICES=8 python -m benchmarks.pipeline
"""

from collections.abc import Callable

from codec.config import resolve
from codec.training.codec.phases import Phase
from codec.training.codec.task import build_step
from codec.training.layout import meshes
from codec.training.layout.mesh_step import MeshStep
from examples import gpt_pipeline

CLIPS = 8
"""In a microbatch."""


def codec_step(stages: int, microbatches: int, schedule: str = "1f1b") -> MeshStep:
    mesh = [f"mesh.stages={stages}", f"mesh.microbatches={microbatches}", f"mesh.schedule={schedule}", "mesh.data=1"]
    config = resolve("encodec_24khz", [f"train.batch_size={CLIPS * microbatches}", *mesh])
    return build_step(config, meshes.mesh_for(config), Phase.ADVERSARIAL)


def codec_bytes(microbatches: int, schedule: str) -> int:
    return codec_step(4, microbatches, schedule).compile().memory_analysis().temp_size_in_bytes


def gpt_bytes(microbatches: int, schedule: str) -> int:
    _, state, step = gpt_pipeline.build(8, microbatches, schedule)
    tokens = gpt_pipeline.batch_at(0, microbatches * gpt_pipeline.MICROBATCH)
    return step.lower(state, tokens).compile().memory_analysis().temp_size_in_bytes


def growth(name: str, measure: Callable[[int, str], int], least: int = 8) -> None:
    for schedule in ("1f1b", "gpipe", "interleaved"):
        few, many = (measure(count, schedule) for count in (least, 64))
        print(f"{name}, {schedule}: {few / 1e6:.2f} MB at {least}, {many / 1e6:.2f} at 64 ({many / few - 1:+.2%})")


if __name__ == "__main__":
    for stages in (2, 3, 4, 6, 8):
        plan = codec_step(stages, 8).pipeline.plan
        print(f"encodec_24khz, {stages} stages: the busiest has {plan.imbalance:.3f}x the mean work")
        for schedule in ("1f1b", "interleaved"):
            plan = codec_step(stages, 8, schedule).pipeline.plan
            print(f"  {schedule}: idle {plan.idle_share:.1%}, a step as long as {plan.duration / 1e9:,.0f} GFLOP")
    growth("GPT on 8 stages", gpt_bytes)
    growth("GPT on 8 stages", gpt_bytes, 16)  # from 13 on, all of 1F1B's slots are in use
    growth("encodec_24khz on 4 stages", codec_bytes)
