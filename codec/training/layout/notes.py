"""What to tell the user about `mesh.*` settings whose effect depends on the devices that the run has found."""

from jax.sharding import Mesh

from codec.config.run import RunConfig
from codec.training.report.display import Display
from parallel.mesh import DATA


def show(config: RunConfig, mesh: Mesh, display: Display) -> None:
    settings = config.mesh
    if settings.stages == 1 and settings.schedule != "1f1b":
        display.warn(f"mesh.schedule={settings.schedule} has no effect with one stage. Set mesh.stages to 2 or more.")
    if (every := settings.sync_every) == 1:
        return
    if mesh.shape[DATA] == 1:
        display.warn(f"mesh.sync_every={every} has no effect with one data shard, which takes the ordinary step.")
        return
    display.say(
        f"Data shards step on their own and average every {every} steps (mesh.sync_every). "
        "The result differs from the ordinary step's, and depends on their number."
    )
    periods = {key: getattr(config.train, key, 0) for key in ("checkpoint_every", "validate_every", "keep_every")}
    if uneven := [f"train.{key}={period}" for key, period in periods.items() if period % every]:
        display.warn(
            f"the data shards also meet for {' and '.join(uneven)}, which changes the result further. "
            f"Multiples of {every} avoid that."
        )
