"""One recording of any length, from blocks of audio to blocks of codes and back, in constant memory."""

import tempfile
from collections.abc import Iterable, Iterator

import numpy as np
from more_itertools import chunked

from codec.audio.decoders import BLOCK
from codec.audio.reading import Counted, cut
from codec.bitstream.encoded import Segment, overlap_add
from codec.inference.engine import Engine
from codec.nn import loudness


def encode(engine: Engine, blocks: Iterable[np.ndarray], codebooks: int) -> Iterator[Segment]:
    config, encoder = engine.config, engine.encoder(codebooks)
    if config.segment_length and config.segment_stride:
        for group in chunked(cut(blocks, config.segment_length, config.segment_stride), engine.rows):
            scales, scaled = zip(*(loudness.normalised(piece, config.loudness_scale) for piece in group), strict=True)
            yield from (Segment(scale, [codes]) for scale, codes in zip(scales, encoder.clips(scaled), strict=True))
    elif config.loudness_scale:
        # The scale is known only at the end, so the audio waits on disk.
        with tempfile.TemporaryFile() as spool:
            energies, counted = np.zeros(2), Counted(blocks)
            for block in counted:
                energies += loudness.energies(block.astype(np.float64))
                spool.write(block.tobytes())
            spool.seek(0)
            scale = np.float32(loudness.scale_from(energies[0], energies[1], counted.length))
            stored = iter(lambda: spool.read(4 * config.channels * BLOCK), b"")
            again = (np.frombuffer(data, np.float32).reshape(-1, config.channels) / scale for data in stored)
            yield Segment(scale, encoder.chunks(again))
    else:
        yield Segment(None, encoder.chunks(blocks))


def decode(engine: Engine, segments: Iterable[Segment], length: int) -> Iterator[np.ndarray]:
    """[samples, channels] blocks at the output rate, for a recording that had `length` samples."""
    length = engine.config.output_samples(length)
    for block in overlap_add(engine.config, _decoded(engine, segments)):
        yield block[:length]
        length = max(0, length - len(block))


def _decoded(engine: Engine, segments: Iterable[Segment]) -> Iterator[np.ndarray]:
    if engine.config.segment_length is None:
        for scale, codes in segments:
            yield from (block * (1 if scale is None else scale) for block in engine.decoder.chunks(codes))
        return
    for group in chunked(((scale, np.concatenate(list(codes))) for scale, codes in segments), engine.rows):
        for (scale, _), audio in zip(group, engine.decoder.clips([codes for _, codes in group]), strict=True):
            yield audio * (1 if scale is None else scale)
