"""Packets survive what links do to them."""

import tarfile
import zlib
from random import Random

import numpy as np
import pytest
import soundfile

import codec
from codec.bitstream import packets
from codec.errors import CodecWarning
from codec.families.spectral.model import SpectralConfig
from codec.identity import Fingerprint
from codec.inference.streaming.streams import DecoderStream
from tests.support.cases import ARCHITECTURES, random_model, real_audio
from tests.support.paths import STORED

# The frame rate and the bits of the speech codecs.
SMALL = SpectralConfig(
    sample_rate=2000, stride=40, width=8, latent_dim=8, codebooks=4, codebook_size=1000, bandwidths=(0.5, 1.5, 2)
)
HOP = SMALL.hop
OTHER = Fingerprint("0007" * 4, "0008" * 4)


@pytest.fixture(autouse=True)
def seeded_stream_numbers(monkeypatch):
    monkeypatch.setattr(packets.secrets, "randbits", Random(0).getrandbits)


@pytest.fixture
def model():
    return random_model(SMALL)


def sent(model, length, frames=1):
    """The packets of a recording, which is pushed a frame at a time so that the tests share few programs."""
    encoder, audio = model.packet_encoder(frames=frames), real_audio(model.config, length)[0]
    pieces = np.split(audio, range(HOP, length, HOP), axis=-1)
    return [packet for piece in pieces for packet in encoder.push(piece)] + encoder.flush()


def heard(model, pieces, **options):
    decoder = model.packet_decoder(**options)
    return np.concatenate([*map(decoder.push, pieces), decoder.flush()], axis=-1)[0], decoder.counts


def read(data):
    reader, found = packets.Reader(SMALL, lambda _: None), []
    for packet in reader.read(data, ended=True):
        reader.latest = packet.description
        found.append(packet)
    return found


def written(count, codebooks=3, frames=1):
    writer, codes = (
        packets.Writer(SMALL, OTHER, frames),
        np.random.default_rng(0).integers(1000, size=(count, codebooks, frames)),
    )
    return [writer.packet(own) for own in codes], codes


@pytest.mark.slow
@pytest.mark.parametrize("config", [SMALL, ARCHITECTURES["causal"]], ids=["spectral", "reflect"])
@pytest.mark.parametrize("frames", [1, 3])
def test_packets_give_the_offline_result(config, frames):
    model = random_model(config)
    # A single sample may lie near zero, so errors are measured against the model's usual level.
    peak = np.abs(model.decode(model.encode(real_audio(config, 90 * config.hop)[0]))).max()
    for length in (1, config.hop, 6 * config.hop - 1, 6 * config.hop, 90 * config.hop + 1):
        audio, counts = heard(model, sent(model, length, frames))
        offline = model.decode(model.encode(real_audio(config, length)[0]))[0]
        np.testing.assert_allclose(audio, offline, rtol=0, atol=1e-5 * peak, strict=True)
        assert counts.lost == counts.skipped_bytes == counts.unfinished_streams == 0


@pytest.mark.parametrize("length", [0, 81, 239, 240])
@pytest.mark.parametrize("frames", [1, 3])
def test_the_length_is_exact_however_the_bytes_are_cut(model, length, frames):
    whole = sent(model, length, frames)
    audio, _ = heard(model, whole)
    assert len(audio) == length
    np.testing.assert_array_equal(heard(model, [bytes([byte]) for byte in b"".join(whole)])[0], audio)


@pytest.mark.parametrize("frames", [1, 5])
def test_the_stated_rate_is_the_real_one(frames):
    one_second = written(100, frames=frames)[0][-50 // frames :]
    assert len(b"".join(one_second)) * 8 / 1000 == pytest.approx(packets.kbps(SMALL, 3, frames))


def test_every_flipped_bit_costs_its_own_packet_at_most():
    sound, codes = written(6)
    for index in (1, 4):
        for bit in range(8 * len(sound[index])):
            damaged = (int.from_bytes(sound[index]) ^ 1 << bit).to_bytes(len(sound[index]))
            found = read(b"".join([*sound[:index], damaged, *sound[index + 1 :]]))
            assert {packet.description.number for packet in found} | {index} == set(range(6))
            assert all(np.array_equal(packet.codes, codes[packet.description.number]) for packet in found)


def test_a_sound_packet_with_impossible_content_is_skipped():
    assert not read(packets.Writer(SMALL, OTHER, 1).packet(np.array([[1000]])))
    assert not read(packets.Writer(SMALL, OTHER, 1).packet(np.zeros((5, 1), int)))
    assert not read(packets.Writer(SMALL, OTHER, 1).packet(np.zeros((1, 2), int), last_samples=2 * HOP))


def test_lost_packets_are_concealed_and_repeated_or_late_ones_dropped(model):
    whole = sent(model, 30 * HOP + 7)
    lossy, counts = heard(model, whole[1:10] + whole[12:])
    assert len(lossy) == 30 * HOP + 7 and counts.lost == 3 and lossy[11 * HOP : 12 * HOP].any()
    muddled = [*whole[1:10], whole[9], whole[12], whole[11], whole[1], *whole[13:], whole[-1]]
    audio, counts = heard(model, muddled)
    np.testing.assert_array_equal(audio, lossy)
    assert (counts.late, counts.streams) == (4, 1)


def test_the_bandwidth_changes_even_if_the_first_news_of_it_is_lost(model):
    encoder, whole = model.packet_encoder(2, frames=2), []
    for index, frame in enumerate(np.split(real_audio(SMALL, 60 * HOP)[0], 60, axis=-1)):
        encoder.bandwidth = 0.5 if 12 <= index < 32 else 2
        whole += encoder.push(frame)
    whole += encoder.flush()
    found = read(b"".join(whole))
    assert [len(packet.codes) for packet in found[:30]] == [4] * 5 + [1] * 11 + [4] * 14
    audio, counts = heard(model, whole[:5] + whole[7:])
    assert len(audio) == 60 * HOP and (counts.lost, counts.skipped_bytes) == (2, 0)


def test_a_decoder_joins_within_a_second(model):
    whole = sent(model, 70 * HOP)
    audio, counts = heard(model, [whole[10][3:], *whole[11:]])
    np.testing.assert_array_equal(audio[2 * HOP :], heard(model, whole)[0][52 * HOP :])
    assert counts.lost == 0 and counts.skipped_bytes == len(b"".join(whole[10:50])) - 3


def test_both_counters_wrap_around(model):
    encoder = model.packet_encoder()
    encoder._writer._next = encoder._writer._next._replace(number=packets.NUMBERS - 10)
    whole = [packet for _ in range(150) for packet in encoder.push(real_audio(SMALL, HOP)[0])] + encoder.flush()
    audio, counts = heard(model, whole[:9] + whole[11:137] + whole[139:])
    assert len(audio) == 150 * HOP and (counts.lost, counts.streams, counts.skipped_bytes) == (4, 1, 0)


def test_a_sender_may_start_again(model):
    first, second = sent(model, 20 * HOP + 1), sent(model, 9 * HOP + 2)
    audio, counts = heard(model, [*first[:12], *second[:5], first[0], first[12], *second[5:], *second])
    alone = heard(model, second)[0]
    np.testing.assert_array_equal(audio, np.concatenate([heard(model, first[:12])[0], alone, alone]))
    assert (counts.streams, counts.unfinished_streams) == (3, 1)


def test_a_long_gap_is_filled_up_to_its_limit(model):
    whole = sent(model, 160 * HOP)
    for limit, filled in ((5, 140), (1, 50)):
        audio, counts = heard(model, whole[:10] + whole[120:], longest_gap=limit)
        assert len(audio) == (20 + filled) * HOP and counts.lost == 140


def test_a_player_conceals_by_its_clock_and_follows_a_sender_that_paused(model):
    whole, decoder = sent(model, 30 * HOP), model.packet_decoder()
    assert decoder.conceal().shape == (1, 0)
    sizes = [decoder.push(packet).size for packet in whole[:5]]
    sizes += [decoder.conceal().size, decoder.push(whole[5]).size, decoder.push(whole[6]).size]
    assert sizes == [HOP] * 6 + [0, HOP]
    for _ in range(20):
        decoder.conceal()
    for packet in whole[7:9]:
        assert decoder.push(packet).size == 0 and decoder.conceal().size == HOP
    assert [decoder.push(packet).size for packet in whole[9:12]] == [HOP] * 3


def test_a_decoder_takes_the_encoders_lists_and_names_what_it_cannot_take(model):
    whole = sent(model, 4 * HOP)
    np.testing.assert_allclose(heard(model, [whole[:2], [], whole[2:]])[0], heard(model, whole)[0], atol=1e-5)
    for wrong in (None, "text", np.zeros((2, 3), np.int32), (whole[0], "address")):
        with pytest.raises(codec.CodecError, match="takes bytes"):
            model.packet_decoder().push(wrong)
    with pytest.raises(codec.CodecError, match="0 to 60 seconds, not None"):
        model.packet_decoder(longest_gap=None)
    with pytest.raises(codec.CodecError, match="at least 1, not 0"):
        model.decoder_stream().warm_up(0)


def test_another_model_and_a_later_version_are_named(model):
    whole, decoder = sent(model, 5 * HOP), model.packet_decoder()
    with pytest.raises(codec.CodecError, match=r"another model \(0007-0008\)"):
        decoder.push(written(1)[0][0])
    fields = whole[0][:1] + b"\3" + whole[0][2:16]
    with pytest.raises(codec.CodecError, match="format version 3; this release reads 2"):
        decoder.push(fields + zlib.crc32(fields).to_bytes(4))
    assert sum(decoder.push(packet).size for packet in whole) == 5 * HOP


@pytest.mark.parametrize("seed", range(12))
def test_no_damage_stops_the_decoder(model, seed):
    random, whole, pieces = np.random.default_rng(seed), sent(model, 60 * HOP, 1 + seed % 2), []
    for packet in whole:
        at = random.integers(len(packet))
        choices = [
            b"",
            packet[:at],
            packet[at:],
            packet[:at] + random.bytes(1) + packet[at + 1 :],
            packet[:at] + random.bytes(random.integers(300)) + packet[at:],
            bytes([random.choice([0, 0xEC, 0xFF])]) * 40,
            whole[random.integers(len(whole))],
        ]
        pieces.append(choices[random.integers(len(choices))] if random.random() < 0.1 * (1 + seed % 6) else packet)
    after = sent(model, 10 * HOP)
    audio, counts = heard(model, pieces + after)
    assert np.isfinite(audio).all() and counts.lost + counts.late + counts.skipped_bytes
    np.testing.assert_allclose(audio[-10 * HOP :], heard(model, after)[0], atol=1e-5)


def fine_tuned(model):
    """The same codebooks, with another decoder."""
    params = model.variables["params"] | {"decoder": random_model(model.config, 1).variables["params"]["decoder"]}
    return codec.Model(model.config, model.variables | {"params": params})


def test_other_weights_on_the_same_codebooks_give_one_warning(model):
    with pytest.warns(CodecWarning, match="these codebooks but other weights") as caught:
        audio, _ = heard(fine_tuned(model), sent(model, 5 * HOP))
    assert len(audio) == 5 * HOP and len(caught) == 1


def skipping(model, count, gap):
    """Sound packets, each after `gap` missing ones."""
    writer, whole = packets.Writer(model.config, model.fingerprint, 1), []
    for index in range(count):
        # No codebooks so far, so that each has a description.
        writer._next = writer._next._replace(number=index * (gap + 1), codebooks=0)
        whole.append(writer.packet(np.zeros((1, 1), int)))
    return whole


@pytest.mark.parametrize("at_once", [True, False])
def test_packets_that_are_nearly_all_gaps_are_refused_and_the_decoder_goes_on(model, at_once):
    decoder, whole, samples = model.packet_decoder(), skipping(model, 200, 1000), 0
    with pytest.raises(codec.CodecError, match=r"skip numbers: 7,000 are missing and 7 came.*--live"):
        for piece in [whole] if at_once else whole:
            samples += decoder.push(piece).size
    assert samples + decoder.flush().size == (6 * 250 + 7) * HOP
    assert decoder.push(sent(model, 5 * HOP)).size == 5 * HOP


def test_a_link_that_loses_four_packets_in_five_or_is_live_is_never_refused(model, monkeypatch):
    monkeypatch.setattr(DecoderStream, "conceal", lambda _, frames, following: np.zeros((1, frames * HOP), "f4"))
    assert len(heard(model, [skipping(model, 400, 4)])[0]) == (5 * 399 + 1) * HOP
    assert len(heard(model, [skipping(model, 300, 1000)], longest_gap=0.2)[0]) == (11 * 299 + 1) * HOP


@pytest.mark.parametrize("version", [1, 2])
def test_stored_packets_give_the_stored_audio(tmp_path, version):
    """They change their bandwidth, and have two frames each."""
    for number in range(1, version + 1):  # A later version's archive has only other packets for the same audio.
        with tarfile.open(STORED / f"packets-{number}.tar.gz") as archive:
            archive.extractall(tmp_path, filter="data")
    data, expected = (tmp_path / "clip.packets").read_bytes(), soundfile.read(tmp_path / "decoded.wav")[0]
    audio, counts = heard(codec.load(tmp_path / "model"), [bytes([byte]) for byte in data])
    assert data[1] == version and expected.std() > 0.005
    assert counts.lost == counts.skipped_bytes == counts.unfinished_streams == 0
    np.testing.assert_allclose(audio, expected, atol=1e-4)
