"""The headers of MP3, MP2 and ADTS frames, one at a time and as a pattern that matches many."""

import re
from functools import cache
from itertools import product
from typing import NamedTuple

HEADER_BYTES = 7
VBRI_PLACE = 36
_AAC_RATES = (96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000, 7350)
_MPEG1_KBPS = {
    2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
}
_MPEG2_KBPS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)


class Form(NamedTuple):
    """What all frames of a stream have in common."""

    codec: str
    sample_rate: int
    channels: int
    samples: int


def header(data: bytes, place: int) -> tuple[Form, int] | None:
    """The form and the size of the frame that starts here, if one does."""
    if place + HEADER_BYTES > len(data) or data[place] != 0xFF or (second := data[place + 1]) < 0xE0:
        return None
    if second & 0xF6 != 0xF0:
        return _mpeg_header(second, data[place + 2], data[place + 3] >= 0xC0)
    size = (data[place + 3] & 3) << 11 | data[place + 4] << 3 | data[place + 5] >> 5
    form = _adts_form(data[place + 2], data[place + 3] >> 6)
    return (form, size) if form and size > 7 else None


@cache
def _mpeg_header(second: int, third: int, mono: bool) -> tuple[Form, int] | None:
    version, layer, bitrate, rate = second >> 3 & 3, 4 - (second >> 1 & 3), third >> 4, third >> 2 & 3
    if version == 1 or layer not in (2, 3) or bitrate in (0, 15) or rate == 3:
        return None
    sample_rate = (44100, 48000, 32000)[rate] // {3: 1, 2: 2, 0: 4}[version]
    kbps = (_MPEG1_KBPS[layer] if version == 3 else _MPEG2_KBPS)[bitrate - 1]
    samples = 576 if layer == 3 and version != 3 else 1152
    size = samples * kbps * 125 // sample_rate + (third >> 1 & 1)
    return Form(f"mp{layer}float", sample_rate, 1 if mono else 2, samples), size


@cache
def _adts_form(third: int, low_channel_bits: int) -> Form | None:
    rate = third >> 2 & 15
    return Form("aac", _AAC_RATES[rate], (third & 1) << 2 | low_channel_bits, 1024) if rate < len(_AAC_RATES) else None


def xing_place(form: Form) -> int:
    """Where an MP3 frame that holds a summary has "Xing" or "Info"."""
    return 4 + ((17, 32) if form.samples == 1152 else (9, 17))[form.channels - 1]


@cache
def frames_pattern(form: Form, count: int) -> re.Pattern[bytes]:
    """Matches `count` MP3 or MP2 frames of this form that follow each other, unless one of them holds a summary.

    It jumps from header to header in C, which is many times as fast as a loop over `header` or FFmpeg's packets.
    """
    seconds, sizes = set(), {}
    for second, third in product(range(0xE0, 0x100), range(0x100)):
        if (found := _mpeg_header(second, third, form.channels == 1)) and found[0] == form:
            seconds.add(second)
            sizes[third] = found[1]
    by_size = (
        _one_of({third for third in sizes if sizes[third] == size}) + b".{%d}" % (size - 3)
        for size in sorted(set(sizes.values()))
    )
    mode = rb"[\xc0-\xff]" if form.channels == 1 else rb"[\x00-\xbf]"
    no_summary = b"(?!.{%d}(?:Xing|Info)|.{%d}VBRI)" % (xing_place(form) - 2, VBRI_PLACE - 2)
    frame = rb"\xff%s(?=.%s)%s(?:%s)" % (_one_of(seconds), mode, no_summary, b"|".join(by_size))
    return re.compile(b"(?:%s){%d}" % (frame, count), re.DOTALL)


def _one_of(values: set[int]) -> bytes:
    return b"[%s]" % re.escape(bytes(sorted(values)))
