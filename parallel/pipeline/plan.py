"""A pipeline's plan, for people to read."""

from dataclasses import dataclass
from typing import NamedTuple

from parallel.pipeline.schedule import Schedule


class StagePlan(NamedTuple):
    blocks: list[str]
    forward: float
    """Operations for one microbatch."""
    backward: float
    """Likewise, with the recomputation."""
    weight_bytes: int


@dataclass(frozen=True)
class Plan:
    stages: list[StagePlan]
    schedule: Schedule

    @property
    def shares(self) -> list[float]:
        """Each stage's share of the work."""
        work = [stage.forward + stage.backward for stage in self.stages]
        return [amount / max(sum(work), 1) for amount in work]

    @property
    def imbalance(self) -> float:
        """The busiest stage's work over the mean."""
        return max(self.shares) * len(self.stages)

    @property
    def idle_share(self) -> float:
        return self.schedule.idle_share(
            [stage.forward for stage in self.stages], [stage.backward for stage in self.stages]
        )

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
