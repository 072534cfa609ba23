"""The watchdog's threads, in one process and on a quick clock."""

import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest

from parallel.runtime import watchdog
from parallel.runtime.watchdog import HEARTBEAT_SECONDS, Watchdog


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Starts a watchdog for each process. Each one's reason is noted instead of ending anything."""
    dogs = []

    def end(self, reason, stacks=False):
        self._write(reason)
        self.reason = reason
        self._stopped.set()

    def start(count, timeout=60):
        dogs.extend(Watchdog(tmp_path, index, count, timeout) for index in range(count))
        assert not any(dog.unseen(30) for dog in dogs)
        return dogs

    monkeypatch.setattr(watchdog, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(Watchdog, "end", end)
    yield start
    for dog in dogs:
        dog.stop()


def reasons(dogs):
    for dog in dogs:
        dog._thread.join(60)
    return {dog.reason for dog in dogs}


def test_traffic_is_linear_and_all_still_learn_who_is_behind_and_which_deadline_passed(job, monkeypatch):
    reads, read = Counter(), Watchdog._read
    monkeypatch.setattr(Watchdog, "_read", lambda self, peer: reads.update([(self._index, peer)]) or read(self, peer))
    dogs = job(6)
    for dog in dogs:
        dog.enter("loading data", 7, 0.5 if dog is dogs[4] else 60)
        if dog is not dogs[4]:
            dog.enter("computing", 7, 60)
    (reason,) = reasons(dogs)
    assert reason.startswith("process 4 is behind: step 7, loading data. The deadline of 0.5 s has passed")
    assert len(reads) == 2 * 5


def test_a_stall_of_all_blames_nobody(job):
    dogs = job(2)
    dogs[1].enter("computing", 1, 60), dogs[0].enter("computing", 1, 0.5)
    assert "all processes are stuck together" in reasons(dogs).pop()


def test_progress_counts_as_life_for_the_process_and_for_those_that_wait(job):
    dogs = job(3)
    for dog in dogs:
        dog.enter("indexing", None, 1.5)
        if dog is not dogs[2]:
            dog.enter("waiting", None, 1.5)
    until = dogs[0]._clock + 3
    while dogs[0]._clock < until:
        dogs[2].progress()
        assert all(dog._thread.is_alive() for dog in dogs)
        time.sleep(0.01)
    assert "process 2 is behind: indexing" in reasons(dogs).pop()


def test_a_file_whose_changes_do_not_show_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "HEARTBEAT_SECONDS", 0.02)
    dog = Watchdog(tmp_path, 0, 2, 60)
    (tmp_path / "1").write_text('{"phase": "cached for ever", "deadline": 60}')
    assert dog.unseen(0.5) == [1]
    dog.stop()


def test_a_name_is_given_new_content_at_most_once_a_heartbeat(job, monkeypatch):
    assert HEARTBEAT_SECONDS >= 1
    renames, replace = [], Path.replace
    monkeypatch.setattr(Path, "replace", lambda a, b: renames.append((a, b.name, time.monotonic())) or replace(a, b))
    dogs = job(2)
    dogs[0].enter("computing", 1, 0.1)
    reasons(dogs)  # The last write, which gives the reason, waits for its turn too.
    times = [at for _, name, at in renames if name == "0"]
    assert min(later - earlier for earlier, later in pairwise(times)) >= watchdog.HEARTBEAT_SECONDS
    assert len({draft for draft, _, _ in renames}) == len(renames)


def test_the_others_learn_the_address_that_process_0_gives(job):
    first, second = job(2)
    assert first.share_address("127.0.0.1:5") == second.share_address(None) == "127.0.0.1:5"
