"""Storage that stalls is given up on, and storage that is only slow is not."""

import threading
import time

import pytest

from torchtitan_monarch.store.files import StorageRunner, note_progress


def test_retries_strand_one_thread_which_stops_once_it_wakes():
    storage, thawed, threads, finished = StorageRunner(0.2), threading.Event(), [], []

    def work():
        threads.append(threading.current_thread())
        thawed.wait()
        note_progress()
        finished.append(True)

    for _ in range(3):
        with pytest.raises(TimeoutError, match="no progress"):
            storage.call(work)
    thawed.set()
    (stranded,) = threads
    stranded.join()
    assert not finished
    storage.set_stall_seconds(60)
    storage.call(work)
    assert finished


def test_slow_work_that_progresses_is_waited_for():
    def work():
        for _ in range(150):
            time.sleep(0.01)
            note_progress()
        return "done"

    assert StorageRunner(1.0).call(work) == "done"
