"""The controller process: its lock, its signals, its record, and its clean-up."""

import contextlib
import functools
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from torchtitan_monarch import rocm
from torchtitan_monarch.adapters.titan.exporters import open_exporters
from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_FAILED, EXIT_STOPPED
from torchtitan_monarch.ft.runtime.checkpoint_folder import CheckpointFolder
from torchtitan_monarch.launcher import monarch_settings
from torchtitan_monarch.launcher.controller.loop import Loop
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.run_lock import RunLock
from torchtitan_monarch.launcher.schedulers import hand_over, open_scheduler
from torchtitan_monarch.observe.console import Console
from torchtitan_monarch.observe.events import EVENTS_FORMAT, EventLog

_TICK_SECONDS = 0.05
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_STATUSES = {EXIT_COMPLETED: "completed", EXIT_STOPPED: "stopped"}


def run_controller(job: Job, config: Any) -> int:
    """Run the job to its end, and return the exit status. `config` has the plugin's tables."""
    if (exit_status := hand_over(job)) is not None:
        return exit_status
    settings = job.fault_tolerance
    is_local = job.monarch.scheduler == "local"
    warnings = rocm.preflight(settings.process_group, settings.transport) if is_local else []
    monarch_settings.apply(settings.outage_timeout_seconds)
    import monarch.actor

    from torchtitan_monarch.launcher.controller.supervisor import Result, Supervisor

    with contextlib.ExitStack() as stack:
        stack.callback((lock := RunLock(job.run_dir)).release)
        loop = Loop()
        scheduler = open_scheduler(job, lambda why: loop.post(lambda: emit("queued", detail=why)))
        stack.callback(scheduler.close)
        address = scheduler.start()
        lock.claim(job.id)
        emit = stack.enter_context(_recording(job, config))
        saved_step = next(iter(CheckpointFolder(str(job.run_dir), config.checkpoint.folder).steps()), None)
        emit(
            "job_started",
            format=EVENTS_FORMAT,
            step=saved_step or 0,
            num_replicas=settings.num_replicas,
            platform=rocm.detect_platform(),
            total_steps=config.training.steps,
            sync_steps=settings.sync_steps,
            job=job.id,
            pid=os.getpid(),
            host=socket.gethostname(),
        )
        for warning in warnings:
            emit("warning", detail=warning)

        with monarch_settings.quiet_start():
            reports, receiver = monarch.actor.Channel.open()
        saves = config.checkpoint.enable and not config.checkpoint.load_only
        supervisor = Supervisor(
            job, loop, scheduler, address, reports, emit, saved_step=saved_step, saves_checkpoints=saves
        )

        def receive() -> None:
            with contextlib.suppress(Exception):  # Monarch closes the channel as the process exits.
                while True:
                    loop.post(functools.partial(supervisor.on_report, receiver.recv().get()))

        def on_signal(number: int, _: object) -> None:
            result = Result(EXIT_STOPPED, f"{signal.Signals(number).name}: saving, then stopping")
            loop.post(lambda: supervisor.request_stop(result))

        threading.Thread(target=receive, name="reports", daemon=True).start()
        # Monarch's own hook ends the controller at the first failure of any mesh.
        monarch.actor.unhandled_fault_hook = lambda failure: loop.post(
            functools.partial(supervisor.on_mesh_failure, failure.mesh_name, failure.report())
        )
        for number in _STOP_SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, on_signal))

        result = Result(EXIT_FAILED, "The controller itself failed.")
        try:
            while supervisor.result is None:
                loop.run_for(_TICK_SECONDS)
                supervisor.tick(time.monotonic())
            result = supervisor.result
        finally:
            supervisor.lighthouse.kill()
            scheduler.close()
            status = _STATUSES.get(result.exit_status, "failed")
            emit("job_finished", status=status, step=supervisor.step, detail=result.detail)
    return result.exit_status


@contextlib.contextmanager
def _recording(job: Job, config: Any) -> Iterator[Callable[..., None]]:
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(contextlib.closing(EventLog(job.run_dir)))
        sinks: list[Any] = [Console(), *open_exporters(config, job.run_dir)]
        for sink in sinks:
            stack.callback(sink.close)

        def emit(event: str, **fields: Any) -> None:
            record = log.emit(event, **fields)
            for sink in sinks:
                sink.on_event(record)

        yield emit
