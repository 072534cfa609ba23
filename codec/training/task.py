"""What the training loop needs to know about the thing that it trains."""

from collections.abc import Callable, Mapping
from typing import Protocol

from jax.sharding import Mesh

from codec.config.run import RunConfig
from codec.runs.folder import Run
from codec.training.inputs import Inputs
from codec.training.layout.memory import Need
from codec.training.layout.mesh_step import MeshStep, State
from codec.training.report.display import Display
from codec.training.report.health import Health
from codec.training.validation import Occasion


class Task(Protocol):
    """A codec or a language model, as the loop sees it. Every state that its methods take is on the host."""

    @property
    def config(self) -> RunConfig: ...

    @property
    def fixed_keys(self) -> tuple[str, ...]:
        """Prefixes of the keys that give a checkpoint its shapes or its meaning."""

    @property
    def float64(self) -> bool:
        """Whether the run computes in double precision."""

    @property
    def phases(self) -> Mapping[int, str]:
        """The first step of each program that the run needs, with a few words on it."""

    def introduce(self, display: Display) -> None:
        """Say what is trained, and warn of settings that are unlikely to be meant."""

    def needs(self) -> list[Need]:
        """Lower bounds on memory that follow from the config, without the step's activations."""

    def mesh(self) -> Mesh:
        """The devices in the config's layout. Raises if the layout does not fit them."""

    def shapes(self) -> State:
        """The state with a shape and a dtype in place of each array."""

    def begin(self, inputs: Inputs, display: Display) -> State:
        """The state before step 1. Its `skipped` counts the steps that were not finite."""

    def for_checkpoint(self, state: State) -> State:
        """The state without what `from_checkpoint` can make again."""

    def from_checkpoint(self, state: State) -> State:
        """The state to go on from, given one that has zeros in place of what its checkpoint left out."""

    def step(self, mesh: Mesh, number: int) -> MeshStep:
        """The program for the phase that step `number` is in."""

    def health(self, run: Run, skipped: int, warn: Callable[[str], None]) -> Health:
        """The checks of each step's metrics. `skipped` counts the steps skipped before this command."""

    def validate(self, state: State, occasion: Occasion) -> Callable[[], None]:
        """Run the networks over the clips on the default device, and leave nothing in its memory.

        `state` has no moments. Returns the rest of the work, which needs only the host: scoring, and logging.
        """

    def keeps(self, number: int) -> bool:
        """Whether this step must be saved, whatever `train.checkpoint_every` says."""

    def keep_start(self, state: State, run: Run) -> None:
        """Write what later steps are compared with, given the state before step 1."""

    def export(self, state: State, number: int, run: Run) -> None:
        """Write what users load, after a checkpoint."""

    def is_exported(self, state: State, number: int, run: Run) -> bool:
        """False if a command died between this step's checkpoint and its export."""

    def summarise(self, run: Run, display: Display) -> None:
        """Show a finished run's scores, and how to use its model."""
