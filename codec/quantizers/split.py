"""A semantic codebook beside a residual quantizer (Défossez et al., arXiv 2410.00037, section 3.3)."""

from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int
from pydantic import Field

from codec.config.registry import QUANTIZERS
from codec.config.schema import QuantizerConfig
from codec.nn.interface import Variables
from codec.nn.layers import AnyArray, upcast
from codec.quantizers.interface import Quantization, Quantizer, TrainingStep, Update
from codec.quantizers.residual import ResidualQuantizer, Statistics
from codec.quantizers.usage import perplexity, perplexity_metrics

PARTS = ("semantic", "acoustic")


@QUANTIZERS.register("split")
class SplitQuantizer(Quantizer):
    """Two residual quantizers that are given the same latents, and whose values are added.

    The semantic part is the first codebook, and the acoustic part is all the others. The acoustic part does not code
    what the semantic one left over, so distillation can shape the first codebook at little cost to the sound. Each part
    works between two linear projections of its own.
    """

    codebook_dim: Annotated[int, Field(ge=1, le=8192)] = 256
    """The size of the vectors in the codebooks. The semantic and the acoustic part each project the latents to it."""

    unread_collections = ("ema",)
    can_skip = True

    def setup(self) -> None:
        self.semantic = ResidualQuantizer(1, self.codebook_size, self.codebook_dim)
        self.acoustic = ResidualQuantizer(self.codebooks - 1, self.codebook_size, self.codebook_dim)
        # A GPU's reduced precision would flip near-tied codes.
        self.project_in = {part: nn.Dense(self.codebook_dim, use_bias=False, precision="highest") for part in PARTS}
        self.project_out = {part: nn.Dense(self.dim, use_bias=False, precision="highest") for part in PARTS}

    def quantize(
        self, latents: Float[Array, "batch frames dim"], active: Int[Array, "batch"], step: TrainingStep | None = None
    ) -> Quantization:
        values, codes, errors, statistics = [], [], [], {}
        for index, part in enumerate(PARTS):
            own_active, own_step = _share(part, active), None
            if step is not None:
                keys = jax.vmap(jax.random.fold_in, (0, None))(step.keys, index)
                own_step = step._replace(keys=keys, most_active=_share(part, step.most_active))
            result = getattr(self, part).quantize_examples(self.project_in[part](upcast(latents)), own_active, own_step)
            values.append(self.project_out[part](result.values))
            codes.append(result.codes)
            errors.append(result.summed_errors)
            statistics[part] = result.statistics
        semantic_errors, acoustic_errors = errors
        if step is not None:
            semantic_errors *= step.semantic_commitment
        return Quantization(
            jnp.add(*values).astype(latents.dtype),
            jnp.concatenate(codes, -1),
            {"commitment": jnp.mean((semantic_errors + acoustic_errors) / active)},
            statistics if step else None,
        )

    def encode(self, latents: Float[AnyArray, "batch frames dim"], codebooks: int) -> Int[Array, "batch frames used"]:
        counts = {"semantic": 1, "acoustic": codebooks - 1}
        codes = [
            getattr(self, part).encode(self.project_in[part](upcast(latents)), n) for part, n in counts.items() if n
        ]
        return jnp.concatenate(codes, -1)

    def decode(self, codes: Int[AnyArray, "batch frames used"]) -> Float[Array, "batch frames dim"]:
        """A code outside the codebook gives NaN."""
        values = self.project_out["semantic"](self.semantic.decode(codes[..., :1]))
        if codes.shape[-1] > 1:
            values += self.project_out["acoustic"](self.acoustic.decode(codes[..., 1:]))
        return values

    def unrounded(self, latents: Float[Array, "batch frames dim"]) -> Float[Array, "batch frames dim"]:
        return jnp.add(*(self.project_out[part](self.project_in[part](latents)) for part in PARTS))

    def embeddings(self) -> Float[Array, "codebooks codes dim"]:
        return jnp.concatenate([self.project_out[part](getattr(self, part).embeddings()) for part in PARTS])

    @property
    def code_dim(self) -> int:
        return self.codebook_dim

    @nn.nowrap
    def check(self) -> None:
        if self.codebooks < 2:
            raise ValueError(
                "the split quantizer needs a semantic and an acoustic codebook. Set codebooks to 2 or more"
            )

    @nn.nowrap
    def start(self, variables: Variables, key: Array, latents: Float[Array, "frames dim"], trained: bool) -> Variables:
        started = {}
        for part, own_key in zip(PARTS, jax.random.split(key), strict=True):
            projected: Any = self.apply(variables, latents, part, method="project")
            started[part] = self._part(part).start(_of_part(variables, part), own_key, projected, trained)
        return variables | _joined(started)

    def project(self, latents: Float[Array, "frames dim"], part: str) -> Float[Array, "frames codebook_dim"]:
        """What the codebooks of one part are given."""
        return self.project_in[part](latents)

    @nn.nowrap
    def update(self, state: Variables, statistics: dict[str, Statistics], settings: QuantizerConfig) -> Update:
        updates = {part: self._part(part).update(_of_part(state, part), statistics[part], settings) for part in PARTS}
        return Update(
            _joined({part: update.state for part, update in updates.items()}),
            {part: update.restarted for part, update in updates.items()},
            {"replaced": jnp.add(*(update.metrics["replaced"] for update in updates.values()))},
        )

    @nn.nowrap
    def metrics(self, state: Variables, statistics: dict[str, Statistics], used: int) -> dict[str, Array]:
        usage = jnp.concatenate([state["ema"][part]["usage"] for part in PARTS])
        return perplexity_metrics(usage[:used]) | {"semantic_perplexity": perplexity(usage[0])}

    @nn.nowrap
    def with_codebook(self, state: Variables, codebook: Variables) -> Variables:
        return _joined({part: self._part(part).with_codebook(_of_part(state, part), codebook[part]) for part in PARTS})

    @nn.nowrap
    def _part(self, part: str) -> ResidualQuantizer:
        """One part as a module that is bound to no variables."""
        codebooks = 1 if part == "semantic" else self.codebooks - 1
        return ResidualQuantizer(codebooks, self.codebook_size, self.codebook_dim, parent=None)


def _share(part: str, codebooks: Array) -> Array:
    """How many of the leading `codebooks` belong to a part."""
    return jnp.ones_like(codebooks) if part == "semantic" else codebooks - 1


def _of_part(variables: Variables, part: str) -> Variables:
    """One part's state, as the residual quantizer takes it."""
    return {name: parts[part] for name, parts in variables.items() if name != "params"}


def _joined(states: dict[str, Variables]) -> Variables:
    """The inverse of `_of_part`."""
    return {name: {part: states[part][name] for part in PARTS} for name in ("codebook", "ema")}
