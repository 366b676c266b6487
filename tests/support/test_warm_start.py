"""A job that is forked from the tests' server must be a process like one that started cold."""

import os
import signal
import time

import psutil
from jobs import CLI

STALL = "import pathlib, time; pathlib.Path('imported').touch(); time.sleep(600)"


def test_a_forked_job_has_its_own_session_environment_signals_and_exit_status(new_job):
    job = new_job(base={"module": "stall"})
    (job.folder / "stall.py").write_text(STALL)
    job.start()
    while not (job.folder / "imported").exists():
        assert job.process.poll() is None, job.output
        time.sleep(0.02)

    process = psutil.Process(job.process.pid)
    assert process.cmdline()[: len(CLI)] != CLI, "it started cold, as all the other tests' jobs will"
    assert (process.ppid(), os.getsid(process.pid)) == (os.getpid(), process.pid)
    assert process in job.processes() and not new_job().processes()
    job.process.send_signal(signal.SIGINT)
    job.finish(128 + signal.SIGINT)
