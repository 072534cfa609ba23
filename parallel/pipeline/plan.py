"""A pipeline's plan, for people to read."""

from dataclasses import dataclass
from typing import NamedTuple

from parallel.pipeline.schedule import Schedule


class StagePlan(NamedTuple):
    """The blocks on one stage, by name, and what they cost."""

    blocks: list[str]
    forward: float
    """Floating-point operations of the forward pass of one microbatch."""
    backward: float
    """Floating-point operations of the backward pass of one microbatch, including what it recomputes."""
    weight_bytes: int


@dataclass(frozen=True)
class Plan:
    """How a pipeline divides its work over stages and time. `str` gives it as a table."""

    stages: list[StagePlan]
    schedule: Schedule

    @property
    def shares(self) -> list[float]:
        """Each stage's share of the work."""
        work = [stage.forward + stage.backward for stage in self.stages]
        return [amount / max(sum(work), 1) for amount in work]

    @property
    def imbalance(self) -> float:
        """The busiest stage's work divided by the mean over all stages. At best it is 1."""
        return max(self.shares) * len(self.stages)

    @property
    def idle_share(self) -> float:
        """The share of device time spent waiting, estimated from counted operations."""
        forward = [stage.forward for stage in self.stages]
        backward = [stage.backward for stage in self.stages]
        return self.schedule.idle_share(forward, backward)

    def __str__(self) -> str:
        lines = ["stage   work    weights  blocks"]
        for index, (stage, share) in enumerate(zip(self.stages, self.shares, strict=True)):
            lines.append(f"{index:>5} {share:>6.1%} {stage.weight_bytes / 1e6:>7.1f} MB  {', '.join(stage.blocks)}")
        return "\n".join(
            [
                *lines,
                f"The busiest stage has {self.imbalance:.2f}x the mean work.",
                f"Devices are idle {self.idle_share:.0%} of the time, by counted operations.",
                "Schedule (a row a stage, a column a tick; F forward, B backward, then the microbatch):",
                self.schedule.picture(),
            ]
        )
