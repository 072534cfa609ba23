"""The settings of a wav2vec2-style model, under the names that its `config.json` has in transformers."""

import math
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

SAMPLE_RATE = 16000
Size = Annotated[int, Field(ge=1, le=65536)]


class Architecture(BaseModel):
    """The defaults are those of transformers, and describe the base model."""

    model_config = ConfigDict(frozen=True, extra="ignore", protected_namespaces=())

    model_type: Literal["wav2vec2", "hubert", "wavlm"]
    conv_dim: tuple[Size, ...] = Field(default=(512,) * 7, min_length=1)
    conv_kernel: tuple[Size, ...] = (10, 3, 3, 3, 3, 2, 2)
    conv_stride: tuple[Size, ...] = (5, 2, 2, 2, 2, 2, 2)
    conv_bias: bool = False
    feat_extract_norm: Literal["group", "layer"] = "group"
    """`group` normalises the first convolution's output over time; `layer` normalises each one's over channels."""
    feat_proj_layer_norm: bool = True
    num_conv_pos_embeddings: Size = 128
    num_conv_pos_embedding_groups: Size = 16
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: int = Field(default=12, ge=1, le=256)
    num_attention_heads: Size = 12
    do_stable_layer_norm: bool = False
    """Each branch of a layer begins with a norm. Otherwise a norm follows each sum."""
    layer_norm_eps: float = 1e-5
    num_buckets: Size = 320
    max_bucket_distance: Size = 800
    do_normalize: bool = True
    """Each clip gets a mean of zero and a variance of one. This key comes from `preprocessor_config.json`."""

    # Only these values are implemented, so a model with another is refused and not misread.
    hidden_act: Literal["gelu"] = "gelu"
    feat_extract_activation: Literal["gelu"] = "gelu"
    conv_pos_batch_norm: Literal[False] = False
    add_adapter: Literal[False] = False
    adapter_attn_dim: None = None
    sampling_rate: Literal[16000] = 16000

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if not len(self.conv_dim) == len(self.conv_kernel) == len(self.conv_stride):
            raise ValueError("conv_dim, conv_kernel and conv_stride differ in length")
        if self.hidden_size % self.num_attention_heads or self.hidden_size % self.num_conv_pos_embedding_groups:
            raise ValueError("hidden_size does not divide into its heads and groups")
        return self

    @property
    def hop(self) -> int:
        """Samples from one frame to the next."""
        return math.prod(self.conv_stride)

    @property
    def window(self) -> int:
        """The samples that the convolutions read for one frame."""
        window = 1
        for taps, stride in zip(self.conv_kernel[::-1], self.conv_stride[::-1], strict=True):
            window = (window - 1) * stride + taps
        return window

    def shapes(self, layers: int) -> dict[str, tuple[int, ...]]:
        """The name and PyTorch shape of each tensor that is needed to get as far as the end of `layers` layers."""
        width, heads, taps = self.hidden_size, self.num_attention_heads, self.num_conv_pos_embeddings
        shapes: dict[str, tuple[int, ...]] = {}

        def add(name: str, outputs: int, *inputs: int, bias: bool = True) -> None:
            shapes[f"{name}.weight"] = (outputs, *inputs)
            if bias:
                shapes[f"{name}.bias"] = (outputs,)

        for index, outputs in enumerate(self.conv_dim):
            name, inputs = f"feature_extractor.conv_layers.{index}", self.conv_dim[index - 1] if index else 1
            add(f"{name}.conv", outputs, inputs, self.conv_kernel[index], bias=self.conv_bias)
            if index == 0 or self.feat_extract_norm == "layer":
                add(f"{name}.layer_norm", outputs)
        if self.feat_proj_layer_norm:
            add("feature_projection.layer_norm", self.conv_dim[-1])
        add("feature_projection.projection", width, self.conv_dim[-1])
        add("encoder.pos_conv_embed.conv", width, width // self.num_conv_pos_embedding_groups, taps)
        add("encoder.layer_norm", width)
        for index in range(layers):
            name = f"encoder.layers.{index}"
            for part in ("q", "k", "v", "out"):
                add(f"{name}.attention.{part}_proj", width, width)
            add(f"{name}.layer_norm", width)
            add(f"{name}.feed_forward.intermediate_dense", self.intermediate_size, width)
            add(f"{name}.feed_forward.output_dense", width, self.intermediate_size)
            add(f"{name}.final_layer_norm", width)
            if self.model_type == "wavlm":
                add(f"{name}.attention.gru_rel_pos_linear", 8, width // heads)
                shapes[f"{name}.attention.gru_rel_pos_const"] = (1, heads, 1, 1)
                shapes["encoder.layers.0.attention.rel_attn_embed.weight"] = (self.num_buckets, heads)
        return shapes
