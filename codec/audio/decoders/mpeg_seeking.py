"""Finding one frame of an MP3 or MP2 file without a survey of them all. A training clip needs no more."""

from itertools import islice

from codec.audio.decoders.content import Content
from codec.audio.decoders.mpeg_frames import MARK_EVERY, Opening, later_marks
from codec.audio.decoders.mpeg_headers import HEADER_BYTES, header

_MAX_WALKED_BYTES = 1 << 25
"""In a larger file, remembering a survey saves more than it costs."""
_PADDING_SLACK = 2
"""How many bytes an encoder's padding may move a frame from the place that its bitrate gives."""


def find_mark(content: Content, opening: Opening, mark: int) -> int | None:
    """The offset of frame number `mark * MARK_EVERY`, or None if it takes a survey to tell."""
    if mark == 0:
        return opening.begin
    if offset := _by_bitrate(content, opening, mark * MARK_EVERY):
        return offset
    if content.size > _MAX_WALKED_BYTES:
        return None
    return next(islice(later_marks(content, opening.begin, opening.form), mark - 1, None), None)


def _by_bitrate(content: Content, opening: Opening, number: int) -> int | None:
    """A frame's offset, if the summary's number and size of frames show that the bitrate is constant."""
    head = content.read(opening.begin, HEADER_BYTES)
    if opening.end is None or (first := header(head, 0)) is None:
        return None
    form, size = first
    # The size tells the bitrate, which is a multiple of 8 kbit/s. A frame's exact share of it is seldom whole bytes.
    bytes_a_second = round(size * form.sample_rate / form.samples, -3)
    mean_size = bytes_a_second * form.samples / form.sample_rate
    if abs(opening.begin + opening.summary.frames * mean_size - opening.end) > _PADDING_SLACK:
        return None
    earliest = opening.begin + round(number * mean_size) - _PADDING_SLACK
    near = content.read(earliest, 2 * _PADDING_SLACK + HEADER_BYTES)
    for place in range(2 * _PADDING_SLACK + 1):
        if (found := header(near, place)) and found[0] == form and abs(found[1] - mean_size) < 1:
            return earliest + place
    return None
