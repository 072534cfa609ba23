"""A trained codec, ready for audio."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, overload

import jax
import numpy as np

from codec import identity, outputs
from codec.bitstream import ecdc
from codec.bitstream.encoded import Encoded, Segment, overlap_add, segment_frames, segments
from codec.bitstream.language import LanguageModels
from codec.config import ModelConfig
from codec.errors import CodecError
from codec.formats import native
from codec.formats.card import Card
from codec.inference import checks, description, offline
from codec.inference.engine import Engine
from codec.inference.streaming.packet_streams import LONGEST_GAP, PacketDecoder, PacketEncoder
from codec.inference.streaming.pools import Pool
from codec.inference.streaming.streams import DecoderStream, EncoderStream
from codec.module import CodecModule
from codec.nn import loudness
from codec.nn.interface import Variables


class RunLink(Protocol):
    """What a model that was loaded from a run can ask of that run."""

    @property
    def step(self) -> int | None: ...

    @property
    def chosen(self) -> bool:
        """Whether the user asked for this very step, and not just for the run."""

    def keep(self, model: "Model") -> None:
        """See that further training does not lose this model."""

    def writer_of(self, model: "Model", fingerprint: identity.Fingerprint) -> "Model":
        """The run's model for codes with this fingerprint, or `model` if the run has no better one."""

    def describe(self, model: "Model") -> tuple[dict[str, str], list[list[str]]]:
        """For a model card: facts about the training, and a table of scores that may be empty."""


class Model:
    """What `codec.load` returns. Arrays are channels-first, with an optional leading batch axis.

    A list of clips, which may differ in length, gives a list of results. Each clip gets the result that it gets alone.
    """

    def __init__(self, config: ModelConfig, variables: Variables, name: str = identity.OWN_NAME) -> None:
        self.config = config
        self.name = name
        """What `.ecdc` files call it. Meta's reader accepts only its own two models' names."""
        self.variables = variables
        """The variables of `module`. To use changed ones, make a new `Model(model.config, variables)`."""
        self.language_models = LanguageModels()
        self.run_link: RunLink | None = None
        self.credit: Callable[[], dict[str, str]] = dict
        """Gives the licence and the base model, for a card. That may take a download."""
        self._writers: dict[identity.Fingerprint, Model] = {}

    @property
    def module(self) -> CodecModule:
        """The Flax module, which is channels-last: jit, grad, vmap or shard it."""
        return CodecModule(self.config)

    @property
    def sample_rate(self) -> int:
        """The rate of the audio that the model takes."""
        return self.config.sample_rate

    @property
    def output_rate(self) -> int:
        """The rate of the audio that it gives. Only a decoder that was chosen apart can differ from `sample_rate`."""
        return self.config.output_rate

    @property
    def channels(self) -> int:
        return self.config.channels

    @property
    def frame_rate(self) -> float:
        return self.config.frame_rate

    @property
    def bandwidths(self) -> tuple[float, ...]:
        """The bitrates that the model offers, in kbps."""
        return self.config.bandwidths

    def __repr__(self) -> str:
        rate = f"{self.sample_rate}" + ("" if self.output_rate == self.sample_rate else f" to {self.output_rate}")
        layout = "mono" if self.channels == 1 else "stereo"
        return f"<codec.Model: {rate} Hz, {layout}, {self.config.describe_bandwidths()} kbps>"

    @overload
    def encode(self, audio: list[Any], bandwidth: float | None = None) -> list[Encoded]: ...
    @overload
    def encode(self, audio: np.ndarray | jax.Array, bandwidth: float | None = None) -> Encoded: ...
    def encode(self, audio: Any, bandwidth: float | None = None) -> Encoded | list[Encoded]:
        """Audio to codes. The default bandwidth is the family's choice, usually the model's nearest to 6 kbps."""
        results = self._analyse(audio, bandwidth, quantize=True)
        return results if _several(audio) else results[0]

    @overload
    def decode(self, encoded: list[Any]) -> list[np.ndarray]: ...
    @overload
    def decode(self, encoded: Encoded | np.ndarray | jax.Array) -> np.ndarray: ...
    def decode(self, encoded: Any) -> np.ndarray | list[np.ndarray]:
        """Codes to audio at `output_rate`, as long as what was encoded. Bare codes give whole frames.

        It also takes what `encode` of Meta's package returns: a list of each segment's (codes, scale).
        """
        config = self.config
        if checks.is_metas_frames(encoded):
            encoded = checks.from_metas_frames(config, encoded)
        items = [checks.as_encoded(config, item) for item in (encoded if _several(encoded) else [encoded])]
        rows = [checks.code_rows(config, item.codes) for item in items]
        if len({batch.shape[-1] for batch in rows}) > 1:
            return [self.decode(item) for item in items]
        results = self._synthesise(items, rows)
        return results if _several(encoded) else results[0]

    def latents(self, audio: Any) -> Any:
        """The encoder's output before quantization, [latent_dim, frames], of the audio at its loudness scale."""
        results = [encoded.codes for encoded in self._analyse(audio, None, quantize=False)]
        return results if _several(audio) else results[0]

    def decode_latents(self, latents: Any, *, dequantized: bool = False) -> Any:
        """The inverse of `latents`: [latent_dim, frames] to whole frames of audio, with nothing rounded to a code.

        What `dequantize` gives has been through the quantizer's projections already, so it needs `dequantized`.
        """
        items, rows = [], []
        for given in latents if _several(latents) else [latents]:
            frames = checks.latent_frames(self.config, given)
            items.append(Encoded(frames.mT, checks.length_of_latents(self.config, frames.shape[-2])))
            if not dequantized:
                frames = self.engine.unrounded(frames.reshape(-1, frames.shape[-1])).reshape(frames.shape)
            rows.append(frames if frames.ndim == 3 else frames[None])
        results = self._synthesise(items, rows)
        return results if _several(latents) else results[0]

    def quantize(self, latents: Any, bandwidth: float | None = None) -> np.ndarray:
        """[latent_dim, frames] to [codebooks, frames]."""
        frames, codebooks = checks.latent_frames(self.config, latents), self.config.codebooks_at(bandwidth)
        codes = self.engine.quantize(frames.reshape(-1, frames.shape[-1]), codebooks)
        return codes.reshape(*frames.shape[:-1], codebooks).mT

    def dequantize(self, codes: Any) -> np.ndarray:
        """[codebooks, frames] to the decoder's input, which `decode_latents` takes with `dequantized`."""
        codes = checks.bare_codes(self.config, codes)
        rows = checks.code_rows(self.config, codes)
        frames = self.engine.dequantize(rows.reshape(-1, rows.shape[-1]))
        latents = frames.reshape(*rows.shape[:2], self.config.latent_dim)
        return latents.mT if codes.ndim == 3 else latents[0].T

    def encoder_stream(self, bandwidth: float | None = None) -> EncoderStream:
        """A new stream from audio to codes."""
        return self.engine.encoder_stream(self.config.codebooks_at(bandwidth))

    def decoder_stream(self) -> DecoderStream:
        """A new stream from codes to audio."""
        return self.engine.decoder_stream()

    def encoder_pool(self, size: int, bandwidth: float | None = None) -> Pool:
        """A new pool of up to `size` independent streams from audio to codes, which share their steps."""
        return Pool(self.encoder_stream(bandwidth), size)

    def decoder_pool(self, size: int) -> Pool:
        """A new pool of up to `size` independent streams from codes to audio, which share their steps."""
        return Pool(self.decoder_stream(), size)

    def packet_encoder(self, bandwidth: float | None = None, *, frames: int = 1) -> PacketEncoder:
        """A new stream from audio to packets of so many frames each."""
        encoder = PacketEncoder(self.config, self.fingerprint, self.encoder_stream(bandwidth), frames)
        self.keep_in_run()
        return encoder

    def packet_decoder(self, *, longest_gap: float = LONGEST_GAP) -> PacketDecoder:
        """A new stream from packets to audio. It fills at most `longest_gap` seconds of each loss."""
        return PacketDecoder(self, longest_gap)

    def compress(self, audio: Any, bandwidth: float | None = None, *, lm: bool = False) -> bytes:
        """[channels, samples] to the content of an `.ecdc` file; with `lm`, entropy coded if that is smaller."""
        rows, file = checks.audio_rows(self.config, audio), io.BytesIO()
        if len(rows) != 1 or rows.size == 0:
            raise CodecError(f"A file holds one recording of at least one sample, not {list(np.shape(audio))}.")
        ecdc.write(self, [rows[0]], self.config.codebooks_at(bandwidth), file, lm)
        self.keep_in_run()
        return file.getvalue()

    def decompress(self, data: bytes) -> np.ndarray:
        """The content of an `.ecdc` file to [channels, samples]."""
        reader = ecdc.Reader(io.BytesIO(data), "The data")
        return np.concatenate(list(reader.decode(self.writer_of(reader.fingerprint)))).T

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the model to a new folder that `codec.load` reads, with any language models. Returns its path."""
        with outputs.published(path := Path(folder).expanduser(), folder=True) as place:
            native.save(self, place)
            self.card().write(place)
        return path

    # The rest is shared with the package's other modules. It is not in the docs, and may change in any release.

    def encode_blocks(self, blocks: Iterable[np.ndarray], codebooks: int) -> Iterator[Segment]:
        """Encode one recording that arrives in [samples, channels] blocks, in constant memory."""
        return offline.encode(self.engine, blocks, codebooks)

    def decode_segments(self, segments: Iterable[Segment], length: int) -> Iterator[np.ndarray]:
        """Decode one recording, which had `length` samples, into [samples, channels] blocks, in constant memory."""
        return offline.decode(self.engine, segments, length)

    def card(self) -> Card:
        training, scores = self.run_link.describe(self) if self.run_link else ({}, [])
        return Card(self.config, description.facts(self), self.credit(), training, scores)

    def keep_in_run(self) -> None:
        """Called before anything is published that only this model can decode."""
        if self.run_link:
            self.run_link.keep(self)

    def writer_of(self, fingerprint: identity.Fingerprint | None) -> "Model":
        if self.run_link is None or fingerprint is None:
            return self
        writer = self._writers.get(fingerprint) or self.run_link.writer_of(self, fingerprint)
        if writer is not self:
            self._writers = {fingerprint: writer}  # Only the latest, since each has its weights on the device.
        return writer

    def _analyse(self, audio: Any, bandwidth: float | None, quantize: bool) -> list[Encoded]:
        config, items = self.config, audio if _several(audio) else [audio]
        rows = [checks.audio_rows(config, item) for item in items]
        if any(batch.size == 0 for batch in rows):
            raise CodecError("The audio holds no samples.")
        # After the checks: an engine that was made under jax.jit would keep tracers in place of its weights.
        encoder = self.engine.encoder(config.codebooks_at(bandwidth) if quantize else None)
        pieces = (row[span] for batch in rows for row in batch for span in segments(config, len(row)))
        scaled = [loudness.normalised(piece, config.loudness_scale) for piece in pieces]
        analysed = zip(scaled, encoder.clips([piece for _, piece in scaled]), strict=True)
        results = []
        for item, batch in zip(items, rows, strict=True):
            count = sum(1 for _ in segments(config, batch.shape[1]))
            coded = [list(islice(analysed, count)) for _ in batch]
            codes = np.stack([np.concatenate([values for _, values in row]).T for row in coded])
            scales = np.array([[scale for (scale, _), _ in row] for row in coded])
            unbatch = slice(None) if np.ndim(item) == 3 else 0
            results.append(Encoded(codes[unbatch], batch.shape[1], scales[unbatch] if config.loudness_scale else None))
        return results

    def _synthesise(self, items: list[Encoded], rows: list[np.ndarray]) -> list[np.ndarray]:
        """The audio of each item, whose codes or latents are in `rows` as [batch, frames, features]."""
        config = self.config
        cuts = [np.cumsum(list(segment_frames(config, item.length)), dtype=int) for item in items]
        pieces = [
            piece for batch, ends in zip(rows, cuts, strict=True) for row in batch for piece in np.split(row, ends)[:-1]
        ]
        decoded = iter(self.engine.decoder.clips(pieces))
        results = []
        for item, batch, ends in zip(items, rows, cuts, strict=True):
            length = config.output_samples(item.length)
            audio = np.empty((len(batch), config.channels, length), np.float32)
            for index, row in enumerate(audio if item.length else []):
                parts = [next(decoded) for _ in ends]
                if item.scales is not None:
                    scales = np.reshape(item.scales, (len(batch), -1))[index].astype(np.float32)
                    parts = [part * scale for part, scale in zip(parts, scales, strict=True)]
                whole = np.concatenate(list(overlap_add(config, parts))) if config.segment_length else parts[0]
                row[:] = whole[:length].T
            results.append(audio if np.ndim(item.codes) == 3 else audio[0])
        return results

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.config, self.variables)

    @cached_property
    def fingerprint(self) -> identity.Fingerprint:
        return identity.fingerprint(self.config, self.variables)


def _several(given: Any) -> bool:
    return isinstance(given, Sequence) and not any(isinstance(item, Sequence | float | int) for item in given)
