"""Audio to packets and back, for links that lose, damage, repeat and delay them."""

import math
import warnings
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Protocol

import numpy as np

from codec.bitstream import packets
from codec.bitstream.packets import Description, Packet
from codec.config import ModelConfig
from codec.errors import CodecError, CodecWarning
from codec.identity import Fingerprint
from codec.inference.streaming.streams import DecoderStream, EncoderStream

LONGEST_GAP = 5.0
"""Seconds. By default, a longer run of lost packets is shortened to this."""
LIVE_GAP = 0.2
"""The same for a live player. It has already been silent through a gap, so all that is put in adds to its delay."""
_FILLED_PER_DECODED, _SPARE_GAPS = 4, 6
"""A few bytes can claim a long gap. So many frames are filled for each one that came, and so many whole gaps more."""
_MOST_BEHIND = packets.COUNTERS // 2
"""A packet that is more than so many behind is not late: the sender has started again."""
_PATIENCE = 3
"""How often in a row `conceal` may be ahead of the packets before the decoder goes back to them."""


class PacketEncoder:
    """What `model.packet_encoder` returns."""

    def __init__(self, config: ModelConfig, fingerprint: Fingerprint, stream: EncoderStream, frames: int) -> None:
        self._config, self._model, self._stream, self._frames = config, fingerprint, stream, frames
        self._begin()

    def _begin(self) -> None:
        self._writer = packets.Writer(self._config, self._model, self._frames)
        self._waiting: list[np.ndarray] = []
        self._unsent_samples = 0

    @property
    def bandwidth(self) -> float:
        """The codes' kbps. It may be set between pushes, up to the one that the encoder was made with."""
        return self._stream.bandwidth

    @bandwidth.setter
    def bandwidth(self, bandwidth: float) -> None:
        self._stream.bandwidth = bandwidth

    def warm_up(self) -> None:
        """Compile now all that later calls could need."""
        self._stream.warm_up()

    def push(self, audio: Any) -> list[bytes]:
        """The packets that [channels, samples] of audio complete, which may be none."""
        if np.ndim(audio) == 3:
            raise CodecError(f"Packets hold one recording, [channels, samples], not {list(np.shape(audio))}.")
        self._waiting.extend(self._stream.push(audio).T)
        self._unsent_samples += np.shape(audio)[-1]
        return self._whole_packets()

    def flush(self) -> list[bytes]:
        """End the recording, and give its last packets. The next push starts a new one."""
        self._waiting.extend(self._stream.flush().T)
        whole = self._whole_packets()
        last = self._writer.packet(self._take(len(self._waiting)), self._unsent_samples)
        self._begin()
        return [*whole, last]

    def _whole_packets(self) -> list[bytes]:
        whole, samples = [], self._frames * self._config.hop
        while len(self._waiting) >= self._frames and self._unsent_samples >= samples:
            whole.append(self._writer.packet(self._take(self._frames)))
            self._unsent_samples -= samples
        return whole

    def _take(self, count: int) -> np.ndarray:
        """[codebooks, count] codes. Frames from both sides of a change of bandwidth get the lower one."""
        frames, self._waiting = self._waiting[:count], self._waiting[count:]
        codebooks = min(map(len, frames), default=1)
        return np.array([frame[:codebooks] for frame in frames], np.int32).reshape(count, codebooks).T


@dataclass
class Counts:
    """What a decoder has met since it was made."""

    decoded: int = 0
    lost: int = 0
    """Packets that had not come, or not come whole, when they were due."""
    late: int = 0
    """Packets that were dropped because they came twice, or after they were due."""
    skipped_bytes: int = 0
    """Bytes that were damaged, or that came before the stream's first description."""
    streams: int = 0
    unfinished_streams: int = 0
    """Streams whose last packet never came."""


class Codec(Protocol):
    """What decoding packets needs of a model."""

    config: ModelConfig

    @property
    def fingerprint(self) -> Fingerprint: ...

    def writer_of(self, fingerprint: Fingerprint) -> "Codec": ...

    def decoder_stream(self) -> DecoderStream: ...


class PacketDecoder:
    """What `model.packet_decoder` returns. It never waits for a missing packet, so it adds no delay."""

    def __init__(self, model: Codec, longest_gap: float) -> None:
        if not isinstance(longest_gap, int | float | np.number) or not 0 <= longest_gap <= 60:
            raise CodecError(f"longest_gap must be 0 to 60 seconds, not {longest_gap!r}.")
        self._config, self._playing, self._stream = model.config, model, model.decoder_stream()
        self._longest_gap = round(longest_gap * model.config.frame_rate)
        spare_seconds = math.inf if longest_gap <= LIVE_GAP else _SPARE_GAPS * max(longest_gap, LONGEST_GAP)
        self._most_to_fill = self._left_to_fill = spare_seconds * model.config.frame_rate
        # Two, since a sender's earlier packets may still arrive after it has started again with another model.
        self._model_for = lru_cache(2)(partial(_model_for, model))
        self._reader = packets.Reader(model.config, self._model_for)
        self.counts = Counts()
        self._due: int | None = None
        """The number of the next packet to play, or None between streams."""
        self._previous_stream: int | None = None
        self._decoded_in_stream = 0
        self._just_concealed, self._times_ahead = False, 0
        self._codes: list[np.ndarray] = []
        """Of consecutive packets, which are decoded together."""
        self._audio: list[np.ndarray] = []

    def warm_up(self) -> None:
        """Compile now all that later calls could need."""
        self._stream.warm_up()

    def push(self, data: bytes | list[bytes]) -> np.ndarray:
        """The [channels, samples] that these bytes complete. They may be packets, or any piece of a run of packets.

        A list, such as the encoder gives, stands for its items in a row.
        Packets of another model or a later version, or nearly only gaps, raise CodecError. The decoder can then go on.
        """
        self._read(_joined(data), ended=False)
        return self._output()

    def conceal(self) -> np.ndarray:
        """Audio in place of the next packet, for a player that cannot wait for it. There is none between streams."""
        if self._due is not None and self._reader.latest is not None:
            self._lose(1, self._reader.latest.frames, following=None)
            self._due = (self._due + 1) % packets.NUMBERS
            self._just_concealed = True
        return self._output()

    def flush(self) -> np.ndarray:
        """The rest of the audio, once no more bytes will come."""
        self._read(b"", ended=True)
        self._end_stream(last=None)
        self._reader.latest = self._previous_stream = None
        return self._output()

    def _read(self, data: bytes, ended: bool) -> None:
        try:
            for packet in self._reader.read(data, ended):
                self._receive(packet)
        except CodecError:
            self._reader.discard()
            raise
        finally:
            self.counts.skipped_bytes = self._reader.skipped_bytes

    def _receive(self, packet: Packet) -> None:
        description = packet.description
        if self._starts_a_stream(description):
            self._start_stream(description)
        elif not self._is_news(description):
            self.counts.late += 1
            return
        assert self._due is not None
        self._reader.latest = description
        missing = packets.distance(description.number, self._due)
        if missing < 0 and not self._goes_back():
            self.counts.late += 1
            if description.last_samples is not None:
                self._end_stream(description._replace(last_samples=0))
            return
        self._left_to_fill = min(self._most_to_fill, self._left_to_fill + _FILLED_PER_DECODED * packet.codes.shape[1])
        if missing > 0:
            self._due = description.number
            self._allow_gap(missing, description.frames)
            self._lose(missing, description.frames, following=packet.codes)
        if self._codes and len(self._codes[-1]) != len(packet.codes):
            self._decode()
        self._codes.append(packet.codes)
        self._due = (description.number + 1) % packets.NUMBERS
        self._just_concealed, self._times_ahead = False, 0
        self._decoded_in_stream += 1
        self.counts.decoded += 1
        if description.last_samples is not None:
            self._end_stream(description)

    def _starts_a_stream(self, description: Description) -> bool:
        latest = self._reader.latest
        if latest is None:
            return True
        if self._due is None and description.number == 0 and description != latest:
            return True  # Also if the same packets are played a second time.
        if description.stream == latest.stream:
            behind = -packets.distance(description.number, latest.number)
            return description.model != latest.model or behind > _MOST_BEHIND
        # For a while after a sender has started again, its earlier packets may still arrive.
        return description.stream != self._previous_stream or self._decoded_in_stream > _MOST_BEHIND

    def _is_news(self, description: Description) -> bool:
        """Whether it belongs to the stream that is playing, and is later than all packets so far."""
        latest = self._reader.latest
        if latest is None or self._due is None or description.stream != latest.stream:
            return False
        return packets.distance(description.number, latest.number) > 0

    def _goes_back(self) -> bool:
        """Whether to play a packet that `conceal` has replaced. After a pause of the sender, all would be late."""
        self._times_ahead += self._just_concealed
        self._just_concealed = False
        return self._times_ahead >= _PATIENCE

    def _start_stream(self, description: Description) -> None:
        self._end_stream(last=None)
        if (model := self._model_for(description.model)) is not self._playing:
            self._playing, self._stream = model, model.decoder_stream()
        self._previous_stream = self._reader.latest.stream if self._reader.latest else None
        # Where only the very first packets are lost, the audio keeps its length.
        self._due = 0 if description.number < packets.REPEATS else description.number
        self._decoded_in_stream = 0
        self.counts.streams += 1

    def _end_stream(self, last: Description | None) -> None:
        if self._due is None:
            return
        self._decode()
        self._audio.append(self._stream.flush())
        self._due = None
        if last is None or last.last_samples is None:
            self.counts.unfinished_streams += 1
        elif padding := -self._config.output_samples(last.last_samples) % self._config.output_hop:
            self._audio = [self._output()[:, :-padding]]

    def _filled_frames(self, count: int, frames: int) -> int:
        return min(count * frames, max(frames, self._longest_gap))

    def _allow_gap(self, count: int, frames: int) -> None:
        if (filled := self._filled_frames(count, frames)) > self._left_to_fill:
            self.counts.lost += count
            raise CodecError(
                f"The packets skip numbers: {self.counts.lost:,} are missing and {self.counts.decoded:,} came. Gaps "
                f"are filled up to {_FILLED_PER_DECODED} times the audio that came, and "
                f"{self._most_to_fill / self._config.frame_rate:.0f} s more. To play such a link all the same, use "
                f"--live, or longest_gap={LIVE_GAP} in Python."
            )
        self._left_to_fill -= filled

    def _lose(self, count: int, frames: int, following: np.ndarray | None) -> None:
        self._decode()
        self.counts.lost += count
        self._audio.append(self._stream.conceal(self._filled_frames(count, frames), following))

    def _decode(self) -> None:
        if self._codes:
            self._audio.append(self._stream.push_shaped(np.concatenate(self._codes, axis=-1)))
            self._codes = []

    def _output(self) -> np.ndarray:
        self._decode()
        audio, self._audio = self._audio, []
        return np.concatenate([np.zeros((self._config.channels, 0), np.float32), *audio], axis=-1)


def _model_for(model: Codec, named: Fingerprint) -> Codec:
    """The model that decodes the packets which give this name."""
    writer = model.writer_of(named)
    if not writer.fingerprint.has_codebooks_of(named):
        raise CodecError(
            f"The packets were made with another model ({named}) than this one ({model.fingerprint}). Decode with the "
            f"sender's model, or with its run; RUN@{named} names it there."
        )
    if not writer.fingerprint.starts_with(named) and not writer.config.decoder:
        message = f"the packets were made with these codebooks but other weights ({named}), as after fine-tuning."
        warnings.warn(message, CodecWarning, stacklevel=2)
    return writer


def _joined(data: bytes | list[bytes]) -> bytes:
    pieces = data if isinstance(data, list) else [data]
    for piece in pieces:
        if not isinstance(piece, bytes | bytearray | memoryview):
            raise CodecError(
                f"A packet decoder takes bytes or a list of them, not {type(piece).__name__}. "
                "For arrays of codes, use `model.decoder_stream`."
            )
    return b"".join(pieces)
