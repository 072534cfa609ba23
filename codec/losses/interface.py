"""What training asks of a reconstruction loss."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Array, Float

Audio = Float[Array, "batch samples channels"]
Scalar = Float[Array, ""]


@dataclass(frozen=True, kw_only=True)
class Loss:
    """Compares decoded audio with the original. A subclass's fields become the keys of its entry in `loss.extra`."""

    sample_rate: int

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        dataclass(frozen=True, kw_only=True)(cls)

    def __call__(self, decoded: Audio, original: Audio) -> Scalar:
        """A mean over the examples, so that the parts of a batch can be averaged."""
        raise NotImplementedError(f"{type(self).__name__} must implement __call__(decoded, original).")
