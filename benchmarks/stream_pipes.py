"""The delay and the memory of `codec stream encode | codec stream decode`, through real pipes. It needs Linux.

    python -m benchmarks.stream_pipes delay MODEL [SECONDS]
    python -m benchmarks.stream_pipes memory MODEL [MINUTES]

MODEL may be `random:PRESET`, for random weights, which cost the same. `delay` writes each frame at the moment when a
microphone would have finished it, and measures from its first sample to the arrival of all its decoded audio. `memory`
writes ten frames whenever the earlier ones have come out.
"""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import codec
from codec.audio import pcm
from codec.config import resolve
from tests.support.cases import random_model, real_audio


@contextmanager
def commands(name: str) -> Iterator[tuple[subprocess.Popen, subprocess.Popen]]:
    """Both commands, once they have said that they are ready."""
    began, command, pipe = time.perf_counter(), [sys.executable, "-m", "codec", "stream"], subprocess.PIPE
    with (
        subprocess.Popen([*command, "encode", "-m", name], stdin=pipe, stdout=pipe, stderr=pipe) as encoder,
        subprocess.Popen([*command, "decode", "-m", name], stdin=encoder.stdout, stdout=pipe, stderr=pipe) as decoder,
    ):
        try:
            for process in (encoder, decoder):
                print(process.stderr.readline().decode().strip())
            print(f"Start-up took {time.perf_counter() - began:.1f} s.")
            yield encoder, decoder
        finally:
            encoder.stdin.close()
            decoder.stdout.read()
    assert encoder.returncode == decoder.returncode == 0


def frames_of(model: codec.Model, count: int) -> list[bytes]:
    audio = real_audio(model.config, count * model.config.hop)[0]
    return [pcm.to_bytes(frame) for frame in np.split(audio, count, axis=-1)]


def delay(name: str, seconds: str = "20") -> None:
    model = codec.load(name)
    stream, frames = model.encoder_stream(), frames_of(model, round(float(seconds) * model.frame_rate))
    stated, waiting = stream.delay / model.sample_rate, stream.startup_delay // model.config.hop
    with commands(name) as (encoder, decoder):
        began, arrivals = time.perf_counter(), []

        def microphone() -> None:
            for index, frame in enumerate(frames):
                time.sleep(max(0, began + (index + 1) / model.frame_rate - time.perf_counter()))
                os.write(encoder.stdin.fileno(), frame)

        (thread := threading.Thread(target=microphone)).start()
        for frame in frames[:-waiting]:
            assert len(decoder.stdout.read(len(frame))) == len(frame)
            arrivals.append(time.perf_counter() - began)
        thread.join()
    beyond = 1000 * (np.array(arrivals) - np.arange(len(arrivals)) / model.frame_rate - stated)[waiting:]
    median, nearly_all, most = np.quantile(beyond, [0.5, 0.99, 1])
    print(f"Beyond the stated {1000 * stated:.1f} ms: median {median:.1f} ms, 99% {nearly_all:.1f}, most {most:.1f}.")
    print(f"{np.sum(beyond > 20)} of {len(beyond)} frames took over 20 ms more.")


def megabytes(process: subprocess.Popen) -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) * 1024 / 1e6


def memory(name: str, minutes: str = "60") -> None:
    model = codec.load(name)
    frames, in_a_minute = frames_of(model, 300), round(6 * model.frame_rate)
    pieces = [b"".join(frames[start : start + 10]) for start in range(0, len(frames), 10)]
    with commands(name) as (encoder, decoder):
        held_back = model.encoder_stream().delay // model.config.hop - 1
        for index in range(int(minutes) * in_a_minute):
            piece = pieces[index % len(pieces)]
            os.write(encoder.stdin.fileno(), piece)
            size = len(piece) - (0 if index else held_back * len(frames[0]))
            assert len(decoder.stdout.read(size)) == size
            minute, rest = divmod(index + 1, in_a_minute)
            if not rest and (minute == 1 or minute % 10 == 0):
                print(f"Minute {minute}: encoder {megabytes(encoder):.1f} MB, decoder {megabytes(decoder):.1f} MB")


if __name__ == "__main__":
    what, source, *more = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        if source.startswith("random:"):
            source = str(random_model(resolve(source.removeprefix("random:")).model).save(Path(scratch, "model")))
        {"delay": delay, "memory": memory}[what](source, *more)
