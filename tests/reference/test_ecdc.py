"""`.ecdc` files in both directions, against Meta's own reader and writer."""

import importlib

import numpy as np
import pytest
import torch

import codec
from codec.config import resolve
from codec.inference.offline import Segment
from tests.bitstream.test_ecdc import packed, split
from tests.bitstream.test_entropy import saved
from tests.reference import peers
from tests.reference.parity import PEER_WARNINGS
from tests.support.cases import real_audio, relative_error

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings(PEER_WARNINGS)]
meta = importlib.import_module("encodec.compress")


@pytest.mark.parametrize(
    ("name", "lengths"),
    [("encodec_24khz", [1, 319, 320, 321, 480, 32000]), ("encodec_48khz", [1, 321, 48000, 110_000])],
)
@torch.no_grad()
def test_each_decodes_the_others_files(tmp_path, monkeypatch, name, lengths):
    config = resolve(name).model
    torch.manual_seed(0)
    peer = peers.fit_codebooks(peers.randomise(peers.meta_model(config, name)), real_audio(config, 20000, 4))
    peer.set_target_bandwidth(6.0)
    monkeypatch.setitem(meta.MODELS, name, lambda: peer)
    torch.save(peer.state_dict(), tmp_path / "weights.th")
    model = codec.load(tmp_path / "weights.th", name)
    for length in lengths:
        audio = real_audio(config, length)[0]
        ours, theirs = model.compress(audio), meta.compress(peer, torch.from_numpy(audio))
        for data in (ours, theirs):
            assert relative_error(model.decompress(data), meta.decompress(data)[0]) < 1e-4
        frames = peer.encode(torch.from_numpy(audio)[None])
        segments = [Segment(scale and scale.item(), [codes[0].T.numpy()]) for codes, scale in frames]
        assert packed(segments, config) == split(theirs)[1]
        np.testing.assert_array_equal(model.encode(audio).codes, torch.cat([codes[0] for codes, _ in frames], -1))
        assert config.loudness_scale or split(ours)[1] == split(theirs)[1]

    trained_here = codec.Model(config, model.variables)
    with pytest.raises(ValueError, match="unsupported model encodec_jax"):
        meta.decompress(trained_here.compress(audio))


def test_meta_refuses_an_entropy_coded_file(tmp_path):
    model = saved(tmp_path / "model")
    model.name = "encodec_24khz"
    with pytest.raises(ValueError, match="Version not supported"):
        meta.decompress(model.compress(real_audio(model.config, 24000)[0], lm=True))
