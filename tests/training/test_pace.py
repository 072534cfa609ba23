"""A run says early, and once, when its source is too slow for its devices."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

from codec.data.drawing import Drawer
from codec.training.report.health import PaceHealth


def warnings_of(source_seconds, device_seconds, start_up_seconds=0, has_arrays=False):
    """Take 200 steps of 64 clips on a simulated clock. Steps run beside the loop, as they do on devices."""
    now = done_at = 0.0
    said = []

    def batches():
        nonlocal now
        for step in range(1, 201):
            now = max(now, start_up_seconds + step * source_seconds)
            yield np.zeros((64, 1, 1))

    def wait_for_the_devices():
        nonlocal now
        now = max(now, done_at)

    pace = PaceHealth(SimpleNamespace(workers=3, has_arrays=has_arrays), said.append, lambda: now)
    for _ in pace.watch(batches()):
        earlier_done_at, done_at = done_at, max(now, done_at) + device_seconds
        pace.check(SimpleNamespace(block_until_ready=wait_for_the_devices))
        now = max(now, earlier_done_at)
    return said


def test_a_slow_source_is_named_once_with_both_rates_and_the_way_out():
    (warning,) = warnings_of(source_seconds=0.16, device_seconds=0.032, start_up_seconds=30)
    assert "wait 80% of their time" in warning and "gives 398 clips a second" in warning
    assert "could take 2,000" in warning and "data.workers (now 3)" in warning and "codec prepare" in warning


def test_arrays_get_advice_that_applies_to_them():
    (warning,) = warnings_of(source_seconds=0.16, device_seconds=0.032, has_arrays=True)
    assert "data.threads" in warning and "data.workers" not in warning


@pytest.mark.parametrize("source_seconds", [0.001, 0.032, 0.035])
def test_a_source_that_nearly_keeps_up_is_not_warned_of_however_late_it_starts(source_seconds):
    assert not warnings_of(source_seconds, device_seconds=0.032, start_up_seconds=30)


@pytest.mark.slow
def test_a_run_whose_reads_are_slow_gives_the_warning(recipe, ok, monkeypatch):
    batch = Drawer.batch
    monkeypatch.setattr(Drawer, "batch", lambda *arguments: time.sleep(0.2) or batch(*arguments))
    output = ok("train", recipe, "train.steps=55", "train.checkpoint_every=55", "train.validate_every=0")
    assert output.count("Warning: the steps wait") == 1
