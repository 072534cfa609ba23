"""A pipeline's plan, for people to read."""

from dataclasses import dataclass
from string import ascii_lowercase
from typing import NamedTuple

from parallel.pipeline.costs import Work
from parallel.pipeline.schedule import IDLE, Passes, Schedule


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

    chunks: list[list[str]]
    """The names of the blocks in each chunk."""
    weight_bytes: list[int]
    """The size of each chunk's weights."""
    work: Work
    schedule: Schedule

    @property
    def stages(self) -> list[StagePlan]:
        """What each stage holds and does, in all its chunks together."""
        return [self._stage(self.schedule.chunks_of(stage)) for stage in range(self.schedule.stages)]

    def _stage(self, own: range) -> StagePlan:
        amounts: tuple[list, ...] = self.work.forward, self.work.backward, self.weight_bytes
        blocks = [name for chunk in own for name in self.chunks[chunk]]
        return StagePlan(blocks, *(sum(amount[chunk] for chunk in own) for amount in amounts))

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
    def duration(self) -> float:
        """How long a call takes, as the floating-point operations that one device could do in that time."""
        return self.schedule.duration(self.work)

    @property
    def idle_share(self) -> float:
        """The share of device time spent waiting or exchanging, estimated from counted operations."""
        return self.schedule.idle_share(self.work)

    def picture(self, width: int = 110) -> str:
        """Draw the schedule with a row for each stage and a column for each tick, leaving out a long middle."""
        table, digits = self.schedule.table, len(str(self.schedule.microbatches - 1))
        cell_width = 1 + digits + len(self._letter(0))

        def cell(direction: str, passes: Passes, place: tuple[int, int]) -> str:
            chunk, microbatch = passes.chunk[place], passes.microbatch[place]
            return "." * cell_width if chunk == IDLE else f"{direction}{microbatch:0{digits}}{self._letter(chunk)}"

        rows, at_each_end = [], max(1, width // (2 * cell_width + 1) // 2)
        for stage in range(self.schedule.stages):
            places = [(tick, stage) for tick in range(len(table.forward.chunk))]
            ticks = [cell("F", table.forward, place) + cell("B", table.backward, place) for place in places]
            if len(ticks) > 2 * at_each_end:
                ticks[at_each_end:-at_each_end] = ["~"]
            rows.append(f"{stage:>3} | {' '.join(ticks)}")
        return "\n".join(rows)

    def __str__(self) -> str:
        lines = ["stage   work    weights  blocks"]
        for index, (stage, share) in enumerate(zip(self.stages, self.shares, strict=True)):
            start = f"{index:>5} {share:>6.1%} {stage.weight_bytes / 1e6:>7.1f} MB  "
            for chunk in self.schedule.chunks_of(index):
                label = f"{self._letter(chunk)}: " if self._is_interleaved else ""
                lines.append(start + label + ", ".join(self.chunks[chunk]))
                start = " " * len(start)
        cell = "the microbatch and the chunk" if self._is_interleaved else "the microbatch"
        return "\n".join(
            [
                *lines,
                f"The busiest stage has {self.imbalance:.2f}x the mean work.",
                f"Devices are idle {self.idle_share:.0%} of the time, by counted operations.",
                f"Schedule (a row a stage, a column a tick; F forward, B backward, then {cell}):",
                self.picture(),
            ]
        )

    @property
    def _is_interleaved(self) -> bool:
        return len(self.chunks) > self.schedule.stages

    def _letter(self, chunk: int) -> str:
        """Return the letter that tells a chunk from the others of its stage, or nothing if each stage has one."""
        place = chunk // self.schedule.stages
        return ascii_lowercase[place % len(ascii_lowercase)] if self._is_interleaved else ""
