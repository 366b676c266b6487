"""Runs the controller's process from start to end: its lock, its signals, its events, and its clean-up."""

import contextlib
import dataclasses
import os
import signal
import socket
import traceback
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from torchtitan_monarch import background, rocm
from torchtitan_monarch.errors import EXIT_FAILED, EXIT_STOPPED, ConfigError
from torchtitan_monarch.ft.protocol.roster.events import StopAsked
from torchtitan_monarch.ft.protocol.roster.state import JobResult
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.spans import ENDLESS
from torchtitan_monarch.ft.roster.alerts import AlertMonitor
from torchtitan_monarch.ft.roster.event_loop import EventLoop
from torchtitan_monarch.ft.roster.request_server import RequestServer
from torchtitan_monarch.ft.settings import rules_of
from torchtitan_monarch.launcher import monarch_settings
from torchtitan_monarch.launcher.controller.fleet import Fleet
from torchtitan_monarch.launcher.controller.run_lock import STALE_SECONDS, RunLock
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers import open_scheduler, submit_if_outside
from torchtitan_monarch.launcher.start_event import job_started_event
from torchtitan_monarch.launcher.torchrun.peers import has_live_replicas
from torchtitan_monarch.observe.alerts import Notifier
from torchtitan_monarch.observe.console import Console
from torchtitan_monarch.observe.events import EventLog
from torchtitan_monarch.observe.exporters import Exporter
from torchtitan_monarch.store import events, run_folder
from torchtitan_monarch.store.control_folder import ControlFolder
from torchtitan_monarch.store.folders import folders_of, is_outside, try_storage
from torchtitan_monarch.store.lineage import step_to_restore
from torchtitan_monarch.store.settings import CheckpointSettings

_STOP_SIGNALS: tuple[signal.Signals, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


def run_controller(
    job: Job,
    checkpointing: CheckpointSettings,
    total_steps: int | None,
    open_exporters: Callable[[], Sequence[Exporter]],
) -> int:
    """Run the job to its end, and return the exit status. `total_steps` is None if only the replicas know."""
    exit_status = submit_if_outside(job)
    if exit_status is not None:
        return exit_status
    settings = job.fault_tolerance
    notifier = Notifier(job.monarch.alerts)
    is_local = job.monarch.scheduler == "local"
    warnings = rocm.preflight(settings.process_group, settings.transport) if is_local else []
    monarch_settings.apply(settings.outage_timeout_seconds)
    with contextlib.ExitStack() as stack:
        job, storage_warnings = stack.enter_context(_taking_run(job, checkpointing))
        loop = EventLoop()
        scheduler = open_scheduler(job, lambda event: loop.post(lambda: emit(event)))
        stack.callback(scheduler.close)
        address = scheduler.start()

        log = EventLog(job.run_dir)
        stack.callback(log.close, settings.outage_timeout_seconds)
        emit = stack.enter_context(_recording(open_exporters(), log))
        background.on_warning = lambda detail: loop.post(lambda: emit(events.WarningEvent(detail=detail)))
        rules = rules_of(
            job.id, settings, checkpointing, total_steps=total_steps or ENDLESS, monarch=job.monarch
        )
        saved_step = step_to_restore(checkpointing)
        size = ControlFolder(job.run_dir).size(settings)
        emit(_job_started(job, rules, saved_step, size, total_steps))
        if size != settings.num_replicas:
            emit(events.NoteEvent(detail=f"The job keeps the size of {size} that the scale command gave it."))
        for warning in (*warnings, *storage_warnings):
            emit(events.WarningEvent(detail=warning))

        fleet = Fleet(job, rules, loop, scheduler, address, emit, saved_step, size)
        request_server = RequestServer(
            f"controller-{job.id}", settings, checkpointing, fleet.ask, is_alone=True
        )
        alert_monitor = AlertMonitor(job.monarch.alerts, notifier, str(job.run_dir), emit)
        stack.enter_context(_stopping_on_signals(loop, fleet))

        result = _run_loop(loop, fleet, alert_monitor, emit, log)

        request_server.close()
        fleet.close()
        scheduler.close()
        alert_monitor.watch(fleet.roster.state)
        if result.exit_status == EXIT_FAILED:  # The roster does not know how an epilogue went.
            alert_monitor.fail(result.detail)
        alert_monitor.close()
        emit(fleet.roster.finished_event(result))
    if result.exit_status == EXIT_STOPPED and fleet.roster.state.is_stopped_by_command:
        return scheduler.exit_status_after_stop
    return result.exit_status


def _run_loop(
    loop: EventLoop, fleet: Fleet, alert_monitor: AlertMonitor, emit: events.EventSink, log: EventLog
) -> JobResult:
    """Serve the job until it has a result. After an error of the controller's own, the process exits here."""
    try:
        while (result := fleet.result) is None:
            loop.run_for(fleet.roster.rest_seconds)
            fleet.tick()
            alert_monitor.watch(fleet.roster.state)
        return result
    except BaseException:
        # As after a SIGKILL: the replicas notice, save and end. Clearing up would end them unsaved.
        traceback.print_exc()
        emit(events.WarningEvent(detail="The controller itself has failed. The replicas will save and end."))
        alert_monitor.fail("its controller has raised an error")
        alert_monitor.close()
        log.close()
        os._exit(EXIT_FAILED)


def _job_started(
    job: Job, rules: Rules, saved_step: int | None, size: int, total_steps: int | None
) -> events.JobStartedEvent:
    is_local = job.monarch.scheduler == "local"
    event = job_started_event(
        job.fault_tolerance,
        rules,
        run=job.run.id if job.run else None,
        saved_step=saved_step,
        size=size,
        total_steps=total_steps,
        platform=rocm.detect_platform() if is_local else None,  # A cluster's hosts report theirs.
    )
    return replace(
        event,
        pid=os.getpid(),
        host=socket.gethostname(),
        stall_seconds=job.monarch.alerts.stall_seconds,
        short_seconds=job.monarch.alerts.short_seconds,
    )


@contextlib.contextmanager
def _stopping_on_signals(loop: EventLoop, fleet: Fleet) -> Iterator[None]:
    """Turn each stop signal into a request to save and stop, and let the job outlive its terminal."""

    def on_signal(number: int, _: object) -> None:
        request = StopAsked(EXIT_STOPPED, f"{signal.Signals(number).name}: saving, then stopping")
        loop.post(lambda: fleet.roster.feed(request))

    previous = {number: signal.signal(number, on_signal) for number in _STOP_SIGNALS}
    previous[signal.SIGHUP] = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _recording(exporters: Sequence[Exporter], log: EventLog) -> Iterator[events.EventSink]:
    """Yield the function that records an event in the log, on the console and with the exporters."""
    with contextlib.ExitStack() as stack:
        sinks: list[Console | Exporter] = [Console(), *exporters]
        for sink in sinks:
            stack.callback(sink.close)

        def emit(event: events.RunEvent) -> None:
            record = log.emit(event)
            for sink in sinks:
                sink.on_event(record)

        yield emit


@contextlib.contextmanager
def _taking_run(job: Job, checkpointing: CheckpointSettings) -> Iterator[tuple[Job, list[str]]]:
    """Lock the run, give it an identity and try its storage.

    Yields the job with that identity, and warnings.
    """
    run_dir = job.run_dir
    with contextlib.ExitStack() as stack:
        stack.callback(RunLock(run_dir, job.id, STALE_SECONDS).release)
        try:
            identity = run_folder.claim(run_dir)
        except OSError as error:
            raise ConfigError(
                f"Cannot write in {run_dir} ({error.strerror}); choose another dump_folder."
            ) from error
        run_folder.hold(run_dir, identity, job.id)
        stack.callback(run_folder.release, run_dir)
        if has_live_replicas(run_dir):
            raise ConfigError(
                f"Replicas under torchrun are running in {run_dir}; stop them or choose another dump_folder."
            )
        warnings = try_storage(checkpointing)
        root = folders_of(checkpointing)[0].root
        if checkpointing.saves and not warnings and is_outside(root, run_dir):
            # A copy of the run, or another run with the same setting, would save there too.
            stack.callback(RunLock(root, job.id, STALE_SECONDS, setting="checkpoint.folder").release)
        yield dataclasses.replace(job, run=identity), warnings
