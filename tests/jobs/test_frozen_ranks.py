"""A rank that is frozen when its controller dies is ended once its commit is on disk, and not before."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.host.pid_folder import PidFolder

RANK = """
import sys
from pathlib import Path
from types import SimpleNamespace
from torchtitan_monarch.ft.protocol.ledger import CommitIndex
from torchtitan_monarch.launcher.host import frozen_ranks
from torchtitan_monarch.launcher.host.pid_folder import PidFolder
pids, run_dir, job, epoch, step = sys.argv[1:]
frozen_ranks.begin_record(PidFolder(Path(pids)).add("rank"))
frozen_ranks.begin_beating()
commit = SimpleNamespace(commit_index=CommitIndex(int(epoch), 0), step=int(step))
checkpointing = SimpleNamespace(run_dir=run_dir, folder="checkpoint", fallback_folder=None)
frozen_ranks.record_commit(job, commit, checkpointing)
print(flush=True)
sys.stdin.read()
"""


def test_it_is_ended_when_its_peer_has_saved_and_the_resume_does_not_wait_for_it(new_job):
    job = new_job(gates=[8], is_paced=False, training={"steps": 16}).start()
    job.wait_for("commit", replica=0, step=8)
    job.wait_for("commit", replica=1, step=8)
    frozen = processes.identify(job.events("replica_started", replica=1)[0]["pids"][0])
    job.process.send_signal(signal.SIGSTOP)  # So that it cannot act on the frozen rank first.
    os.kill(frozen.pid, signal.SIGSTOP)
    job.process.kill()
    job.process.wait()
    job.open_gate(8)

    # The outage timeout is 900 s, which is longer than a test may take.
    job.start().finish()
    assert not processes.is_alive(frozen)
    assert [event["step"] for event in job.events("job_started")] == [0, 8]


def test_a_rank_is_spared_unless_it_is_frozen_and_its_own_job_has_saved_its_commit(tmp_path):
    run_dir = Path(__file__).parents[1] / "store/format3/run"
    manifest = json.loads((run_dir / "checkpoint/step-8/manifest.json").read_text())
    job, epoch = manifest["job"], manifest["epoch"]
    held = {
        "saved": (job, epoch, 8),
        "older": (job, epoch, 4),
        "later step": (job, epoch, 12),
        "later epoch": (job, epoch + 1, 8),
        "another job": ("other", epoch, 4),
        "awake": (job, epoch, 8),
    }
    pids = PidFolder(tmp_path)
    with contextlib.ExitStack() as stack:
        ranks = {}
        for name, commit in held.items():
            command = [sys.executable, "-c", RANK, tmp_path, run_dir, *map(str, commit)]
            rank = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            ranks[name] = stack.enter_context(rank)
            stack.callback(rank.kill)
        for name in reversed(held):  # Those that must be spared have been frozen for longest.
            assert ranks[name].stdout.readline()
            if name != "awake":
                ranks[name].send_signal(signal.SIGSTOP)
        while ranks["saved"].poll() is None or ranks["older"].poll() is None:
            pids.wait_for_ranks(2)
        pids.wait_for_ranks(2)
        assert {name for name, rank in ranks.items() if rank.poll() is not None} == {"saved", "older"}


def test_a_rank_that_was_spawned_and_never_started_is_not_waited_for(tmp_path):
    """Its controller died between the two, so it has no link on which to notice that."""
    script = RANK.partition("frozen_ranks.begin_beating()")[0] + "print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", script, tmp_path, *"1234"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rank:
        assert rank.stdout.readline()
        PidFolder(tmp_path).wait_for_ranks(900)
        assert rank.wait() == -signal.SIGKILL
