"""`codec stream encode` and `codec stream decode`."""

import gc
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from codec.cli.options import Bandwidth
from codec.errors import CodecError

if TYPE_CHECKING:
    import numpy as np

    from codec.cli.pipes import Pipes
    from codec.inference.model import Model
    from codec.inference.streaming.packet_streams import Counts, PacketDecoder

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Code live audio, from pipe to pipe.")

_AUDIO_BYTES, _PACKET_BYTES = 1 << 18, 1 << 12
"""The most that is read at a time. Either is some seconds of audio."""
_CATCH_UPS = 4

ModelName = Annotated[
    str, typer.Option("--model", "-m", metavar="MODEL", help="A causal model, the same at both ends.")
]
Live = Annotated[
    bool, typer.Option("--live", help="Drop what arrives while the model loads, so that a player does not lag by it.")
]


@app.command()
def encode(
    model: ModelName,
    bandwidth: Bandwidth = None,
    frames: Annotated[int, typer.Option(metavar="N", help="Frames in a packet. More save bytes and add delay.")] = 1,
    live: Live = False,
) -> None:
    """Turn 16-bit PCM on standard input into packets on standard output."""
    from codec.cli.pipes import Pipes

    pipes = Pipes(reads="audio", writes="packets")
    loaded = _load(model)

    from codec.audio import pcm
    from codec.bitstream import packets

    config, encoder = loaded.config, loaded.packet_encoder(bandwidth, frames=frames)
    parser, layout = pcm.Parser(config.sample_rate, config.channels), (config.sample_rate, config.channels)
    if not pipes.is_file:
        encoder.warm_up()
        gc.freeze()  # A full collection would otherwise hold up a frame.
    if live and not pipes.is_file:
        dropped = parser.push(pipes.backlog()).shape[-1]
        _say(f"Dropped the {dropped / config.sample_rate:.1f} s of audio that came during start-up.")
    with pipes.ending_cleanly():
        codebooks = config.codebooks_at(bandwidth)
        _say(
            f"Encoding {pcm.describe(*layout)} (arecord {pcm.alsa_flags(*layout)}): {config.kbps(codebooks):.3g} kbps "
            f"of codes in {packets.kbps(config, codebooks, frames):.3g} kbps of packets."
        )
        for data in pipes.chunks(_AUDIO_BYTES):
            if packets.starts_with_description(data):
                raise CodecError("The input holds packets, not audio. `codec stream decode` takes those.")
            for packet in encoder.push(parser.push(data)):
                pipes.write(packet)
        for packet in [*encoder.push(parser.flush()), *encoder.flush()]:
            pipes.write(packet)


@app.command()
def decode(
    model: ModelName,
    wav: Annotated[
        bool, typer.Option("--wav", help="Start with a WAV header, so that a player needs no flags.")
    ] = False,
    live: Live = False,
) -> None:
    """Turn packets on standard input into 16-bit PCM on standard output, and conceal lost ones."""
    from codec.cli.pipes import Pipes

    pipes = Pipes(reads="packets", writes="samples")
    loaded = _load(model)

    from codec.audio import limiter, pcm
    from codec.inference.streaming.packet_streams import LIVE_GAP

    live, layout = live and not pipes.is_file, (loaded.output_rate, loaded.channels)
    decoder = loaded.packet_decoder(longest_gap=LIVE_GAP) if live else loaded.packet_decoder()
    if not pipes.is_file:
        decoder.warm_up()
        gc.freeze()
    if live:
        _skip_backlog(pipes, decoder)
    limit = limiter.Limiter(loaded.output_rate)

    def play(audio: "np.ndarray") -> None:
        pipes.write(pcm.to_bytes(limit.apply(audio.T).T))

    with pipes.ending_cleanly():
        _say(f"Decoding to {pcm.describe(*layout)} (aplay{'' if wav else ' ' + pcm.alsa_flags(*layout)}).")
        if wav:
            pipes.write(pcm.wav_header(*layout))
        try:
            for data in pipes.chunks(_PACKET_BYTES):
                play(decoder.push(data))
        except CodecError:
            play(decoder.flush())  # What came before the packets that were refused.
            raise
        play(decoder.flush())
        if limit.peak > 1:
            _say(f"Warning: {limiter.describe(limit.peak)}")
        _report(decoder.counts, pipes.interrupted)


def _skip_backlog(pipes: "Pipes", decoder: "PacketDecoder") -> None:
    """The packets are decoded, since they hold the stream's description. That takes time, in which more arrive."""
    for _ in range(_CATCH_UPS):
        backlog = pipes.backlog()
        for start in range(0, len(backlog), _PACKET_BYTES):
            decoder.push(backlog[start : start + _PACKET_BYTES])


def _load(model: str) -> "Model":
    from codec.cli import runtime
    from codec.loading import load

    runtime.cache_compilations()
    return load(model)


def _report(counts: "Counts", interrupted: bool) -> None:
    if counts.skipped_bytes and not counts.decoded:
        raise CodecError(
            f"The input's {counts.skipped_bytes:,} bytes hold no stream from `codec stream encode`, or less than a "
            "second of one. An .ecdc file needs `codec decompress`."
        )
    if not counts.decoded and not interrupted:
        _say("Warning: the input was empty, so there is no audio.")
    if counts.lost or counts.late or counts.skipped_bytes:
        _say(
            f"Warning: {counts.decoded:,} packets were decoded, {counts.lost:,} lost and concealed, and "
            f"{counts.late:,} dropped as late or repeated. {counts.skipped_bytes:,} bytes could not be read."
        )
    if counts.unfinished_streams and not interrupted:
        _say("Warning: a stream stopped before its last packet, so its end may be missing.")


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
