"""A rank's side of its tie to the controller. It is the `Supervisor` that the protocol sees."""

import dataclasses
import faulthandler
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchtitan_monarch.chaos.faults import Injector
from torchtitan_monarch.config.schema import FaultPhase
from torchtitan_monarch.launcher import run_lock
from torchtitan_monarch.launcher.controller.watchdog import Pulse, pulse_seconds
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.messages import Orders, Report
from torchtitan_monarch.launcher.stacks import StackWriter
from torchtitan_monarch.supervision import Activity, Ending, Holding, Member, View

# With no word from the controller for this long, it is dead or has written this host off.
_LEASE_SECONDS = 60.0
_FAULT_ACK_SECONDS = 5.0
_COMPILER_FOLDERS = ("/torch/_inductor/compile_fx", "/torch/_dynamo/convert_frame", "/triton/compiler/",
                     "/triton/runtime/autotuner", "/torch/_inductor/runtime/benchmarking")  # fmt: skip


class Link:
    logs_metrics = True

    def __init__(
        self, job: Job, name: str, rank: int, num_ranks: int, send: Callable[[Report], None]
    ) -> None:
        self.name = f"{job.id}-{name}"
        self.job = job.id
        self.token = job.token
        self.host = ""
        self.backend = ""
        self.injector = Injector(job.chaos.slow_seconds)
        self._training_thread = 0
        self._stacks = StackWriter()
        self._run_dir: Path = job.run_dir
        self._sender, self._rank, self._num_ranks, self._send = name, rank, num_ranks, send
        self._orders = Orders()
        self._orders_changed = threading.Condition()
        self._lease_from = time.monotonic()
        self._doing: tuple[Activity, int, float] = ("startup", 0, time.monotonic())
        self._compiled_at = 0.0
        self._step_seconds: deque[float] = deque()
        self._last_step_seconds = 0.0
        self._struck: set[int] = set()
        self._is_preempted = False
        self._pulse_seconds = pulse_seconds(
            job.num_seats * num_ranks, job.fault_tolerance.hang_timeout_seconds
        )
        threading.Thread(target=self._pulse, name="pulse", daemon=True).start()

    def report(self, kind: str, **fields: Any) -> None:
        self._send(Report(self._sender, self._rank, kind, fields))

    def watch_this_thread(self) -> None:
        self._training_thread = threading.get_ident()
        self._stacks.name_training_thread()

    def obey(self, orders: Orders) -> None:
        with self._orders_changed:
            self._orders, self._lease_from = orders, time.monotonic()
            self._orders_changed.notify_all()

    def wait_for_slot(self) -> Member:
        self._stacks.catch_crashes()  # TorchTitan's `train` has pointed them at the log.
        self.report_activity("wait", 0)
        self.report("ready")
        with self._orders_changed:
            member = self._orders_changed.wait_for(lambda: self._orders.member)
        assert member is not None
        self._catch_preemption()
        return member

    def view(self) -> View:
        return self._orders.view

    def is_preempted(self) -> bool:
        return self._is_preempted

    def is_fenced(self) -> bool:
        is_stale = self._orders.member is not None and self.view().is_dead(self._orders.member)
        has_lapsed = time.monotonic() - self._lease_from > _LEASE_SECONDS / 4
        return is_stale or has_lapsed or run_lock.is_superseded(self._run_dir, self.job)

    def emit(self, event: str, **fields: Any) -> None:
        self.report("event", event=event, time=time.time(), **fields)

    def report_activity(self, activity: Activity, step: int) -> None:
        now = time.monotonic()
        previous, _, since = self._doing
        if previous == "compute" and self._compiled_at < since:
            self._last_step_seconds = now - since
            self._step_seconds.append(now - since)
        self._doing = (activity, step, now)

    def report_holding(self, holding: Holding, addresses: tuple[str, ...]) -> None:
        self.report("holding", holding=holding, addresses=addresses)

    def report_broken(self, group: str) -> None:
        self.report("broken", group=group)

    def report_ending(self, ending: Ending, step: int) -> None:
        self.report_activity("wait", step)
        self.report("ending", ending=ending, step=step)

    def after_training(self, ending: Ending) -> None:
        """The controller has had `report_ending`, and gives the exit status itself."""

    def reach(self, phase: FaultPhase, step: int) -> None:
        if phase == "compute":
            self.injector.drag(self._last_step_seconds)
        if phase in ("startup", "heal"):  # A joiner has no step of its own.
            step = self._orders.job_step
        for number, fault in self._orders.faults.items():
            if fault.phase != phase or step < fault.step or number % self._num_ranks != self._rank:
                continue
            with self._orders_changed:
                if number in self._struck:
                    continue
                self._struck.add(number)
                # The controller must know first, or it would hand the fault to the replacement too.
                self.report("fault", number=number, step=step)
                self._orders_changed.wait_for(lambda: number not in self._orders.faults, _FAULT_ACK_SECONDS)  # noqa: B023
            self.injector.inject(fault.kind)

    def _pulse(self) -> None:
        while True:
            now = time.monotonic()
            if now - self._lease_from > _LEASE_SECONDS:
                print(
                    "The controller has gone silent, so this replica ends itself.",
                    file=sys.stderr,
                    flush=True,
                )
                os.killpg(0, signal.SIGKILL) if os.getpgrp() == os.getpid() else os._exit(1)
            is_compiling = self._is_compiling()
            if is_compiling:
                self._compiled_at = now
            activity, step, since = self._doing
            finished = tuple(self._step_seconds.popleft() for _ in range(len(self._step_seconds)))
            pulse = Pulse(activity, step, now - max(since, self._compiled_at), is_compiling, finished)
            self.report("pulse", **dataclasses.asdict(pulse))
            time.sleep(self._pulse_seconds)

    def _is_compiling(self) -> bool:
        frame = sys._current_frames().get(self._training_thread)
        while frame is not None:
            if any(folder in frame.f_code.co_filename for folder in _COMPILER_FOLDERS):
                return True
            frame = frame.f_back
        return False

    def _catch_preemption(self) -> None:
        """SIGTERM is a notice to leave at the next commit.

        Monarch owns the main thread, where Python's handlers run. `faulthandler` installs one from
        any thread, and its dump into a pipe wakes ours.
        """
        read_end, write_end = os.pipe()
        faulthandler.register(signal.SIGTERM, file=write_end, all_threads=True)

        def wait() -> None:
            while os.read(read_end, 1 << 16):
                self._is_preempted = True

        threading.Thread(target=wait, name="preemption", daemon=True).start()
