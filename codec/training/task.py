"""What the training loop needs to know about the thing that it trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

from jax.sharding import Mesh

from codec.config.run import RunConfig
from codec.runs.folder import Run
from codec.training.inputs import Inputs
from codec.training.layout.memory import Need
from codec.training.layout.mesh_step import Clips, MeshStep, State
from codec.training.report.display import Display
from codec.training.report.health import Health
from codec.training.validation import Occasion

S = TypeVar("S", bound=State)


class Watch(NamedTuple):
    """How the loop follows the loading of batches."""

    say: Callable[[str], None]
    alive: Callable[[], None]
    """Call it whenever long work before the first batch gets further."""
    impatient: Callable[[], bool]
    """Whether the batches should end, if one is late."""


@dataclass(frozen=True)
class Task(ABC, Generic[S]):
    """A codec or a language model, as the loop sees it. Every state that its methods take is on the host."""

    config: RunConfig
    fixed_keys: ClassVar[tuple[str, ...]]
    """Prefixes of the keys that give a checkpoint its shapes or its meaning."""

    @property
    @abstractmethod
    def phases(self) -> Mapping[int, str]:
        """The first step of each program that the run needs, with a few words on it."""

    @abstractmethod
    def introduce(self, display: Display) -> None:
        """Say what is trained, and warn of settings that are unlikely to be meant."""

    @abstractmethod
    def needs(self) -> list[Need]:
        """Lower bounds on memory that follow from the config, without the step's activations."""

    @abstractmethod
    def mesh(self) -> Mesh:
        """The devices in the config's layout. Raises if the layout does not fit them."""

    @abstractmethod
    def shapes(self) -> S:
        """The state with a shape and a dtype in place of each array."""

    @abstractmethod
    def begin(self, inputs: Inputs, display: Display) -> S:
        """The state before step 1."""

    @abstractmethod
    def step(self, mesh: Mesh, number: int) -> MeshStep:
        """The program for the phase that step `number` is in."""

    @abstractmethod
    def validate(self, state: S, occasion: Occasion) -> Callable[[], None]:
        """Run the networks over the clips on the default device, and leave nothing in its memory.

        `state` has no moments. Returns the rest of the work, which needs only the host: scoring, and logging.
        """

    @abstractmethod
    def export(self, state: S, number: int, run: Run) -> None:
        """Write what users load, after a checkpoint."""

    @abstractmethod
    def is_exported(self, state: S, number: int, run: Run) -> bool:
        """False if a command died between this step's checkpoint and its export."""

    @abstractmethod
    def summarise(self, run: Run, display: Display) -> None:
        """Show a finished run's scores, and how to use its model."""

    @property
    def float64(self) -> bool:
        """Whether the run computes in double precision."""
        return False

    def batches(
        self, state: S, inputs: Inputs, steps: range, examples: Sequence[int], watch: Watch
    ) -> AbstractContextManager[Iterator[Clips]]:
        """The rows of these examples in each step's batch, given the state before the first."""
        return inputs.sampler.batches(steps, examples, watch.impatient)

    def for_checkpoint(self, state: S) -> S:
        """The state without what `from_checkpoint` can make again."""
        return state

    def from_checkpoint(self, state: S) -> S:
        """The state to go on from, given one that has zeros in place of what its checkpoint left out."""
        return state

    def health(self, run: Run, skipped: int, warn: Callable[[str], None]) -> Health:
        """The checks of each step's metrics. `skipped` counts the steps skipped before this command."""
        return Health(skipped, warn)

    def keeps(self, number: int) -> bool:
        """Whether this step must be saved, whatever `train.checkpoint_every` says."""
        return False

    def keep_start(self, state: S, run: Run) -> None:
        """Write what later steps are compared with, given the state before step 1."""
        return None
