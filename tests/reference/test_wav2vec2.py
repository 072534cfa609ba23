"""The teacher against transformers: wav2vec2-base-960h on its real weights, and the other kinds on random ones."""

import jax
import numpy as np
import pytest
import torch
import transformers

import codec
from codec.wav2vec2 import loading
from tests.support.cases import SPEECH, relative_error

pytestmark = pytest.mark.reference

RELEASED = "facebook/wav2vec2-base-960h"
TINY = {
    "conv_dim": [8, 12, 10], "conv_kernel": [10, 3, 4], "conv_stride": [5, 2, 4], "hidden_size": 16,
    "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2, "num_conv_pos_embedding_groups": 4,
}  # fmt: skip
LARGE_STYLE = {"feat_extract_norm": "layer", "conv_bias": True, "do_stable_layer_norm": True}
KINDS = {
    "wav2vec2-large": ("wav2vec2", LARGE_STYLE | {"num_conv_pos_embeddings": 7}),
    "hubert": ("hubert", {"feat_proj_layer_norm": False}),
    "wavlm-base": ("wavlm", {}),
    "wavlm-large": ("wavlm", LARGE_STYLE),
}


@pytest.mark.full_size
@torch.no_grad()
def test_the_released_recogniser_gives_the_hidden_states_and_logits_of_transformers():
    try:
        ours = loading.load(RELEASED)
    except codec.CodecError as error:
        if "did not give" not in str(error):
            raise
        pytest.skip(str(error))
    audio = codec.read_audio(SPEECH, 16000, 1)
    given = transformers.Wav2Vec2FeatureExtractor.from_pretrained(RELEASED)(audio, sampling_rate=16000).input_values
    theirs = transformers.Wav2Vec2ForCTC.from_pretrained(RELEASED).eval()
    expected = theirs(torch.tensor(np.array(given)), output_hidden_states=True)
    logits = jax.jit(type(ours).logits)(ours, audio)
    middle = jax.jit(type(ours).hidden_state)(loading.load(RELEASED, 6), audio)
    errors = relative_error(logits, expected.logits), relative_error(middle, expected.hidden_states[6])
    print("logits and layer 6:", errors)
    assert max(errors) < 1e-4
    np.testing.assert_array_equal(logits.argmax(-1), expected.logits.argmax(-1))


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_other_kinds_give_the_hidden_states_of_transformers(kind, tmp_path):
    model_type, settings = KINDS[kind]
    torch.manual_seed(0)
    theirs = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(model_type, **TINY, **settings)
    ).eval()
    for weight in theirs.parameters():
        weight.add_(0.2 * torch.randn_like(weight))
    theirs.save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(tmp_path)
    # A thousand frames reach WavLM's last bucket of distances.
    audio = 5 * codec.read_audio(SPEECH, 16000, 1)[:, :40000]
    expected = theirs(torch.tensor(audio), output_hidden_states=True)
    for layers, wanted in ((2, expected.hidden_states[2]), (None, expected.last_hidden_state)):
        ours = loading.load(str(tmp_path), layers)
        assert relative_error(jax.jit(type(ours).hidden_state)(ours, audio), wanted) < 1e-4
