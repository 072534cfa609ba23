"""Finding the frames of a bare MPEG audio stream: MP3, MP2, or AAC in ADTS.

Such a file has no index and often no length. It may be several files that were joined, with their tags between them.
"""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from codec.audio.decoders.content import Content, id3_size
from codec.audio.decoders.mpeg_headers import HEADER_BYTES, VBRI_PLACE, Form, frames_pattern, header, xing_place

MARK_EVERY = 64
_READ_BYTES = 1 << 16
_STRIDE_BYTES = 1 << 19
"""Enough for `MARK_EVERY` MP3 or MP2 frames of the largest size."""
_LOOKAHEAD = 1 << 15
"""Enough for `_FRAMES_TO_SYNC` frames of the largest size."""
_FRAMES_TO_SYNC = 3
_DECODER_DELAY = 529
_TAGS = (b"TAG", b"APETAGEX", b"LYRICSBEGIN")


class Summary(NamedTuple):
    """What an encoder's Xing, Info or VBRI frame says about the frames after it. Zero stands for unknown."""

    frames: int = 0
    size: int = 0
    delay: int = 0
    padding: int = 0


@dataclass(slots=True)
class Run:
    """Consecutive frames of one form, which were one file before any joining."""

    form: Form
    summary: Summary
    count: int = 0
    marks: "array[int]" = field(default_factory=lambda: array("q"))
    """The offset of every `MARK_EVERY`th frame."""

    @property
    def length(self) -> int:
        """Its samples, less the encoder's delay and padding."""
        padding = self.summary.padding if self.count == self.summary.frames else 0
        return max(0, self.count * self.form.samples - self.summary.delay - padding)


class Survey(NamedTuple):
    runs: list[Run]
    problems: list[str]


def first_frame(content: Content) -> tuple[int, Form, bytes] | None:
    """The offset, form and bytes of the frame that follows the file's tags, if a stream starts there."""
    offset = content.after_id3()
    data = content.read(offset, _LOOKAHEAD)
    found = header(data, 0)
    return (offset, found[0], data[: found[1]]) if found and _starts_stream(data, 0) else None


def opens_stream(data: bytes) -> bool | None:
    """Whether the first bytes from a pipe are frames, or None if it takes more of them to tell."""
    forms, place = set(), 0
    for _ in range(_FRAMES_TO_SYNC):
        if place + HEADER_BYTES > len(data):
            return None
        if (found := header(data, place)) is None:
            return False
        forms.add(found[0])
        place += found[1]
    return len(forms) == 1


class Opening(NamedTuple):
    """What the first frame of a file says of the run that it starts."""

    form: Form
    summary: Summary
    begin: int
    """The offset of the first frame that holds audio."""
    end: int | None
    """Where the frames end, if the summary gives their number and their size, and that size is the file's."""

    @property
    def stated_length(self) -> int:
        return Run(self.form, self.summary, self.summary.frames).length


def opening(content: Content) -> Opening | None:
    if (first := first_frame(content)) is None:
        return None
    offset, form, frame = first
    if (summary := _summary(frame, form)) is None:
        return Opening(form, Summary(), offset, None)
    end = offset + summary.size
    following = content.read(end, 129)
    is_whole = end == content.size or (len(following) == 128 and following.startswith(b"TAG"))
    return Opening(form, summary, offset + len(frame), end if is_whole and summary.frames else None)


def survey(content: Content) -> Survey:
    """Walk over all frames, without decoding them."""
    runs: list[Run] = []
    stray: list[tuple[int, int]] = []
    end = 0
    run = None
    walk = frames(content, 0)
    while found := next(walk, None):
        offset, form, frame = found
        summary = _summary(frame, form)
        starts_run = run is None or summary is not None or form != run.form
        if offset != end and not _is_tags(content, end, offset, zeros_too=starts_run):
            stray.append((end, offset))
        end = offset + len(frame)
        if run is None or starts_run:
            runs.append(run := Run(form, summary or Summary()))
        if summary is not None:
            continue
        if run.count % MARK_EVERY == 0:
            run.marks.append(offset)
            if later := list(later_marks(content, offset, form)):
                run.count += MARK_EVERY * len(later)
                end = later.pop()
                run.marks.extend(later)
                walk = frames(content, end, form)
                continue
        run.count += 1
    problems = []
    missing = sum(max(0, run.summary.frames - run.count) * run.form.samples / run.form.sample_rate for run in runs)
    is_all_frames = not stray and content.read(end, 3) in (b"", b"TAG")
    if len(runs) == 1 and runs[0].summary.frames == runs[0].count + 1 and is_all_frames:
        first = opening(content)
        if first and first.end:
            missing = 0  # No byte is missing, so the encoder has counted the frame that holds the summary.
    if missing:
        problems.append(f"is cut short or damaged: {missing:.2f} s of the audio that its header gives are missing")
    elif header(content.read(end, 8).ljust(8, b"\x01"), 0):
        problems.append("is cut short in the middle of a frame")
    elif not _is_tags(content, end, content.size, zeros_too=True):
        stray.append((end, content.size))
    if stray:
        total = sum(last - first for first, last in stray)
        problems.append(f"has {total:,} bytes that are not audio, the first at byte {stray[0][0]:,}")
    return Survey([run for run in runs if run.length], problems)


def frames(content: Content, base: int, form: Form | None = None) -> Iterator[tuple[int, Form, bytes]]:
    """The offset, form and bytes of each frame from `base` on. `form` is given if a frame is known to start there."""
    while data := content.read(base, _READ_BYTES + _LOOKAHEAD):
        place, limit = 0, min(len(data), _READ_BYTES)
        while place < limit:
            found = header(data, place)
            if found and place + found[1] <= len(data) and (found[0] == form or _starts_stream(data, place)):
                form, size = found
                yield base + place, form, data[place : place + size]
                place += size
            elif size := _tag_size(data[place : place + 32]):
                place += size
            else:
                form = None
                candidate = data.find(b"\xff", place + 1, limit)
                candidate = limit if candidate < 0 else candidate
                tag = data.find(b"ID3", place + 1, candidate + 2)
                place = candidate if tag < 0 else tag
        base += place


def later_marks(content: Content, offset: int, form: Form) -> Iterator[int]:
    """The offset after every `MARK_EVERY`th frame from the one at `offset`, for as long as nothing comes between."""
    if form.codec == "aac":  # Its frames have too many sizes for a pattern.
        return
    pattern, place = frames_pattern(form, MARK_EVERY), 1
    while place:
        data, place = content.read(offset, _STRIDE_BYTES), 0
        while found := pattern.match(data, place):
            place = found.end()
            yield offset + place
        offset += place


def regular_frames(content: Content, offset: int, form: Form) -> Iterator[bytes]:
    """The frames from the one at `offset`, up to the first stray byte, summary or change of form."""
    for found_at, found_form, frame in frames(content, offset, form):
        if found_at != offset or found_form != form or _summary(frame, form):
            return
        yield frame
        offset += len(frame)


def _starts_stream(data: bytes, place: int) -> bool:
    """Any bytes may look like one header. A stream has several in a row, or ends with the file."""
    forms = set()
    for _ in range(_FRAMES_TO_SYNC):
        if (found := header(data, place)) is None:
            return bool(forms) and (place == len(data) or data.startswith(_TAGS, place))
        forms.add(found[0])
        place += found[1]
    return len(forms) == 1


def _summary(frame: bytes, form: Form) -> Summary | None:
    """What the frame says about the stream, if it is the one without audio that encoders put first."""
    if form.codec != "mp3float":
        return None
    place = xing_place(form)
    if not frame.startswith((b"Xing", b"Info"), place):
        return Summary() if frame.startswith(b"VBRI", VBRI_PLACE) else None
    flags = int.from_bytes(frame[place + 4 : place + 8])
    place += 8
    values = []
    for bit, size in enumerate((4, 4, 100, 4)):  # The frames, the bytes, a seek table and the quality.
        size *= flags >> bit & 1
        values.append(int.from_bytes(frame[place : place + size]))
        place += size
    if not frame.startswith((b"LAME", b"Lavf", b"Lavc"), place):
        return Summary(values[0], values[1])
    delay, padding = divmod(int.from_bytes(frame[place + 21 : place + 24]), 1 << 12)
    return Summary(values[0], values[1], delay + _DECODER_DELAY, max(0, padding - _DECODER_DELAY))


def _tag_size(head: bytes) -> int:
    """The size of the ID3v2 or APE tag that starts here. Pictures in them may look like frames."""
    is_ape_header = head.startswith(b"APETAGEX") and len(head) == 32 and head[23] & 0x20
    return 32 + int.from_bytes(head[12:16], "little") if is_ape_header else id3_size(head)


def _is_tags(content: Content, begin: int, end: int, zeros_too: bool) -> bool:
    """Whether the bytes between two frames are only tags, or the padding that may surround a stream."""
    while begin < end:
        data = content.read(begin, min(end - begin, _READ_BYTES))
        if size := _tag_size(data[:32]):
            begin += size
        elif data.startswith(b"TAG"):
            begin += 355 if data.startswith(b"TAG+") else 128
        elif data.startswith(b"LYRICSBEGIN") or b"APETAGEX" in data[-160:]:
            return True
        elif zeros_too and data.startswith(b"\0"):
            begin += len(data) - len(data.lstrip(b"\0"))
        else:
            return False
    return begin == end
