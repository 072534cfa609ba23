"""The parts of a run in which the discriminators are absent, warming up, or in use."""

import enum

from codec.config import Config


class Phase(enum.Enum):
    """Each phase is a program of its own, so that an unused discriminator costs nothing."""

    RECONSTRUCTION = "no discriminator"
    WARMUP = "the discriminator learns, and the generator ignores it"
    ADVERSARIAL = "both networks learn from each other"

    @staticmethod
    def at(config: Config, step: int) -> "Phase":
        start = config.discriminator.start_step
        if start is None or step < start:
            return Phase.RECONSTRUCTION
        return Phase.WARMUP if step < start + config.discriminator.warmup_steps else Phase.ADVERSARIAL

    @staticmethod
    def starts(config: Config) -> dict["Phase", int]:
        """The phases of a run in order, each with its first step."""
        start = config.discriminator.start_step or 1
        first_steps: dict[Phase, int] = {}
        for step in (1, start, start + config.discriminator.warmup_steps):
            if step <= config.train.steps:
                first_steps.setdefault(Phase.at(config, step), step)
        return first_steps
