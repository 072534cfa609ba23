"""STOI and PESQ when packets are lost, with concealment and with silence in their place.

    python -m benchmarks.stream_loss MODEL KBPS FOLDER [EVERY]

FOLDER is the set `report` of benchmarks/voices.py, of which every EVERY-th clip is scored. Each packet holds one frame
and is lost by a draw of its own, but for the first and the last. All ways of filling the gaps meet the same losses.

Silence can be put in several ways, and each score is compared with that of the best. The two that mute the output mute
the concealed audio, so their decoder comes out of a gap in as good a state.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

import codec
from codec.evaluation import intervals, perceptual

SHARES = (0.05, 0.1)
CONCEALED = ("concealed", "concealed before the next packet")
SILENT = ("muted", "muted with fades of 5 ms", "the codes of silence")


def received(model: codec.Model, packets: list[bytes], lost: np.ndarray, waits: bool) -> np.ndarray:
    """A decoder that `waits` learns of a loss from the next packet, as in a pipe. Otherwise a clock tells it."""
    decoder, pieces, arrived = model.packet_decoder(), [], b""
    for packet, is_lost in zip(packets, lost, strict=True):
        if not is_lost:
            arrived += packet
        elif not waits:
            pieces += [decoder.push(arrived), decoder.conceal()]
            arrived = b""
    return np.concatenate([*pieces, decoder.push(arrived), decoder.flush()], axis=-1)


def muted(audio: np.ndarray, lost: np.ndarray, hop: int, fade: int) -> np.ndarray:
    """Each fade takes `fade` samples from the start of a gap, or from the start of the frame after it."""
    kept = np.concatenate([np.ones(fade - 1), np.repeat(~lost, hop)])
    return audio * np.convolve(kept, np.ones(fade) / fade, "valid")[: audio.shape[-1]].astype(np.float32)


def versions(model: codec.Model, bandwidth: float, audio: np.ndarray, seed: int) -> dict[tuple[float, str], np.ndarray]:
    encoder, hop = model.packet_encoder(bandwidth), model.config.hop
    packets, encoded = encoder.push(audio) + encoder.flush(), model.encode(audio, bandwidth)
    silence = model.encode(np.zeros((model.channels, 20 * hop), np.float32), bandwidth).codes[:, 10:11]
    found = {(0.0, "no loss"): model.decode(encoded)}
    for share in SHARES:
        lost = np.random.default_rng([seed, round(100 * share)]).random(len(packets)) < share
        lost[[0, -1]] = False
        concealed = received(model, packets, lost, waits=True)
        codes = np.where(lost[: encoded.codes.shape[1]], silence, encoded.codes)
        filled = [
            concealed,
            received(model, packets, lost, waits=False),
            muted(concealed, lost, hop, 1),
            muted(concealed, lost, hop, model.sample_rate // 200),
            model.decode(codec.Encoded(codes, encoded.length, None)),
        ]
        found |= {(share, name): heard for name, heard in zip(CONCEALED + SILENT, filled, strict=True)}
    return found


def main(name: str, bandwidth: str, folder: str, every: str = "1") -> None:
    model, metrics, scores = codec.load(name), perceptual.available(visqol=False), defaultdict(list)
    for seed, path in enumerate(sorted(Path(folder).rglob("*.flac"))[:: int(every)]):
        audio = codec.read_audio(path, model.sample_rate, model.channels)
        for (share, way), heard in versions(model, float(bandwidth), audio, seed).items():
            assert heard.shape == audio.shape
            for metric, score in metrics.items():
                scores[metric, share, way].append(score(audio, heard, model.sample_rate))
    for metric in metrics:
        table = {key[1:]: np.array(values, float) for key, values in scores.items() if key[0] == metric}
        scored = np.isfinite(list(table.values())).all(0)
        table = {key: values[scored] for key, values in table.items()}
        print(f"{metric}, {scored.sum()} of {len(scored)} clips: {table[0, 'no loss'].mean():.3f} with no loss")
        for share in SHARES:
            print(f"  {share:.0%} lost: " + ", ".join(f"{way} {table[share, way].mean():.3f}" for way in SILENT))
            best = max((table[share, way] for way in SILENT), key=np.mean)
            for way in CONCEALED:
                gains = table[share, way] - best
                low, high = intervals.bootstrap(gains, np.ones(len(gains))) or (np.nan, np.nan)
                print(f"    {way} {table[share, way].mean():.3f}: {gains.mean():+.3f} ({low:+.3f} to {high:+.3f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
