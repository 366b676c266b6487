"""Both launchers begin a launch's events with `job_started`, and must fill it in alike."""

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.launcher.sync_choice import recorded_sync_settings
from torchtitan_monarch.store import events
from torchtitan_monarch.version import __version__


def job_started_event(
    settings: FaultToleranceConfig,
    rules: Rules,
    *,
    run: str | None,
    saved_step: int | None,
    size: int,
    total_steps: int | None,
    platform: str | None,
) -> events.JobStartedEvent:
    """Return the event, without the fields that only the roster's host knows, such as the alerts' limits."""
    return events.JobStartedEvent(
        format=events.EVENTS_FORMAT,
        version=__version__,
        step=saved_step or 0,
        num_replicas=size,
        platform=platform,
        total_steps=None if settings.is_bounded_by_data else total_steps,
        sync_steps=settings.rounds.sync_steps,
        save_steps=rules.save_steps,
        job=rules.job,
        run=run,
        sync_settings=recorded_sync_settings(settings),
        sync_note=settings.sync_note or None,
    )
