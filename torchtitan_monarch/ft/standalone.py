"""The supervisor of a replica under torchrun, where there is no controller.

Replicas find each other through small files in the run folder. torchrun restarts them.
"""

import contextlib
import json
import os
import secrets
import signal
import socket
import threading
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist
import xxhash

from torchtitan_monarch import net, rocm
from torchtitan_monarch.config.schema import FaultPhase, FaultToleranceConfig
from torchtitan_monarch.errors import EXIT_STOPPED, ConfigError
from torchtitan_monarch.ft.runtime.checkpoint_folder import CheckpointFolder
from torchtitan_monarch.observe.events import EVENTS_FORMAT, EventLog
from torchtitan_monarch.supervision import Activity, Donor, Ending, Holding, Member, View

_REFRESH_SECONDS = 0.2
_PROBE_SECONDS = 2.0
# A replica that has ended is a reason for a late joiner to end too, but not for a later run.
_ENDING_SECONDS = 600.0


class StandaloneSupervisor:
    logs_metrics = False

    def __init__(self, config: Any, settings: FaultToleranceConfig) -> None:
        self._lighthouse = os.environ.get("TORCHFT_LIGHTHOUSE")
        if not self._lighthouse or "://" not in self._lighthouse:
            raise ConfigError(
                "A replica needs TORCHFT_LIGHTHOUSE=http://HOST:PORT. Start `torchtitan-monarch lighthouse` "
                "and export what it prints, or set monarch.enable = true to have everything started for you."
            )
        self._config, self._settings = config, settings
        self._run_dir = Path(config.dump_folder)
        self._folder = self._run_dir / "replicas"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._is_first_rank = int(os.environ["RANK"]) == 0
        self.name = f"replica-{settings.replica_id}"
        self.token = _shared_token(self._folder / "token")
        self.job = xxhash.xxh3_64_hexdigest(self.token.encode())[:8]
        self.host = net.choose_address(settings.interface, self._lighthouse)
        self.backend = rocm.prepare_worker(None, settings.process_group, None)
        self._events = EventLog(self._run_dir)
        self._member = Member(settings.replica_id, 0)
        self._record: dict[str, Any] = {}
        self._view = View(self._lighthouse)
        self._is_preempted = False

    def wait_for_slot(self) -> Member:
        slot = self._member.slot
        previous = self._read_records().get(slot, {})
        attempt, *pids = self._gather(previous.get("attempt", -1) + 1, os.getpid())
        self._member = Member(slot, attempt)
        self._record = {"attempt": attempt, "holding": "nothing"}
        self._refresh()
        if self._is_first_rank:
            self._write_record()
            self._announce(previous, pids)
        threading.Thread(target=self._keep_refreshing, name="view", daemon=True).start()
        signal.signal(signal.SIGTERM, self._on_notice)
        signal.signal(signal.SIGUSR1, self._on_notice)
        return self._member

    def view(self) -> View:
        return self._view

    def is_preempted(self) -> bool:
        return self._is_preempted

    def is_fenced(self) -> bool:
        return self._view.is_dead(self._member)

    def emit(self, event: str, **fields: Any) -> None:
        self._events.emit(event, replica=self._member.slot, attempt=self._member.attempt, **fields)

    def report_activity(self, activity: Activity, step: int) -> None:
        """Nothing watches for hangs under torchrun."""

    def report_holding(self, holding: Holding, addresses: tuple[str, ...]) -> None:
        self._write_record(holding=holding, addresses=addresses)

    def report_broken(self, group: str) -> None:
        if self._is_first_rank:
            self._write_record(broken=group)

    def report_ending(self, ending: Ending, step: int) -> None:
        self._write_record(holding="nothing", ending=ending, step=step, ended_at=time.time(), goal=self._goal)
        others = [record for slot, record in self._read_records().items() if slot != self._member.slot]
        is_over = ending == "completed" or not any(map(_is_serving, others))
        if is_over and self._is_first_to(f"ended-{step}-{ending}"):
            self._events.emit("job_finished", status=ending, step=step)

    def reach(self, phase: FaultPhase, step: int) -> None:
        """[chaos] needs the controller."""

    def after_training(self, ending: Ending) -> None:
        if ending == "stopped":
            raise SystemExit(EXIT_STOPPED)

    @property
    def _goal(self) -> int:
        return self._config.training.steps

    def _gather(self, attempt: int, pid: int) -> list[int]:
        """Rank 0's attempt number, then every rank's pid."""
        pairs = [(attempt, pid)] * dist.get_world_size()
        dist.all_gather_object(pairs, (attempt, pid))
        return [pairs[0][0], *(pid for _, pid in pairs)]

    def _announce(self, previous: dict[str, Any], pids: list[int]) -> None:
        if self._view.may_restore:
            steps = CheckpointFolder(str(self._run_dir), self._config.checkpoint.folder).steps()
            if self._is_first_to(f"started-{max(steps, default=0)}-{self._goal}"):
                self._events.emit(
                    "job_started",
                    format=EVENTS_FORMAT,
                    step=max(steps, default=0),
                    num_replicas=self._settings.num_replicas,
                    platform=rocm.detect_platform(),
                    total_steps=self._goal,
                    sync_steps=self._settings.sync_steps,
                    job=self.job,
                )
        if previous and "ending" not in previous:
            self._events.emit(
                "replica_failed",
                replica=self._member.slot,
                attempt=previous["attempt"],
                cause="unknown",
                detail="torchrun restarted it; its output has the cause",
            )
        self.emit("replica_started", pids=pids, hosts=[socket.gethostname()], standby=False)

    def _is_first_to(self, what: str) -> bool:
        try:
            (self._folder / f".{what}").touch(exist_ok=False)
        except OSError:
            return False
        return True

    def _on_notice(self, *_: object) -> None:
        self._is_preempted = True

    def _keep_refreshing(self) -> None:
        while True:
            time.sleep(_REFRESH_SECONDS)
            self._refresh()

    def _refresh(self) -> None:
        records = self._read_records()
        others = {slot: record for slot, record in records.items() if slot != self._member.slot}
        # Only a joiner needs to know who is alive, and it costs a connection to each.
        is_joining = self._record.get("holding") != "offer" and self._is_first_rank
        holders = {slot: record for slot, record in others.items() if is_joining and _is_serving(record)}
        self._view = View(
            lighthouse=self._lighthouse,
            donors=tuple(
                Donor(Member(slot, record["attempt"]), tuple(record["addresses"]))
                for slot, record in holders.items()
                if record["holding"] == "offer"
            ),
            dead_attempts={slot: r["attempt"] - ("ending" not in r) for slot, r in records.items()},
            broken_groups=tuple(record["broken"] for record in records.values() if "broken" in record),
            may_restore=is_joining and not any(record["holding"] == "offer" for record in holders.values()),
            finished=any(
                record.get("ending") == "completed"
                and record["goal"] == self._goal
                and time.time() - record["ended_at"] < _ENDING_SECONDS
                for record in others.values()
            ),
        )

    def _read_records(self) -> dict[int, dict[str, Any]]:
        records = {}
        for slot in range(self._settings.num_replicas):
            with contextlib.suppress(OSError, ValueError):
                records[slot] = json.loads((self._folder / f"replica-{slot}.json").read_bytes())
        return records

    def _write_record(self, **changes: Any) -> None:
        self._record |= changes
        if self.is_fenced():
            return
        partial = self._folder / f".{self.name}.{secrets.token_hex(4)}"
        with contextlib.suppress(OSError):  # A full disk must not end training.
            partial.write_text(json.dumps(self._record))
            partial.replace(self._folder / f"{self.name}.json")


def _is_serving(record: dict[str, Any]) -> bool:
    """The file outlives a killed replica, but its state server does not."""
    if record["holding"] == "nothing":
        return False
    try:
        socket.create_connection(net.split_address(record["addresses"][0]), _PROBE_SECONDS).close()
    except OSError:
        return False
    return True


def _shared_token(path: Path) -> str:
    """The first replica to come makes it. A link is atomic, also on NFS."""
    mine = path.with_name(f".token.{secrets.token_hex(4)}")
    mine.touch(mode=0o600)
    mine.write_text(secrets.token_hex(32))
    with contextlib.suppress(FileExistsError):
        os.link(mine, path)
    mine.unlink()
    return path.read_text()
