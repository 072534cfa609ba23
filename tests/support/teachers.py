"""A tiny wav2vec2 model with random weights, saved as transformers would save it."""

import json

import numpy as np
from safetensors.numpy import save_file

from codec.wav2vec2.architecture import Architecture

SETTINGS = {
    "model_type": "wav2vec2", "conv_dim": [8, 8], "conv_kernel": [20, 6], "conv_stride": [10, 4], "hidden_size": 12,
    "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}  # fmt: skip


def write_teacher(folder, without=(), **changes):
    random, tensors = np.random.default_rng(0), {}
    for name, shape in Architecture(**SETTINGS).shapes(2).items():
        draw = random.standard_normal(shape, np.float32)
        scaled = draw / np.sqrt(draw[0].size) if draw.ndim > 1 else 0.1 * draw + name.endswith("weight")
        tensors[f"wav2vec2.{name}"] = scaled.astype(np.float32)
    folder.mkdir()
    save_file({name: value for name, value in tensors.items() if name not in without}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(SETTINGS | changes))
    return folder
