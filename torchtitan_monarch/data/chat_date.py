"""The date that a run gives to a chat template, such as Llama 3.2's, that writes today's.

The date becomes part of every conversation's tokens. If it followed the clock, the data would change at
midnight and from one time zone to the next, and no replica could return to its place in it.
"""

from datetime import UTC, date, datetime, timedelta
from pathlib import Path

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.observe.events import EVENTS_FILE, read_events

# The date is the name of an empty file in this folder, so a host that starts beside another never reads half.
_FOLDER = "chat-date"


def today() -> date:
    return datetime.now(UTC).date()


def of_run(run_dir: Path) -> date:
    """Return the run's date. The first call for a run chooses it."""
    if not _kept(run_dir):
        earlier = possible_in_release_2(run_dir)
        _add(run_dir, earlier[0] if earlier else today())
    return date.fromisoformat(min(_kept(run_dir)).name)


def replace(run_dir: Path, day: date) -> None:
    """Give the run the date of a checkpoint that it goes on from."""
    _add(run_dir, day)
    for path in _kept(run_dir):
        if path.name != day.isoformat():
            path.unlink(missing_ok=True)


def possible_in_release_2(run_dir: Path) -> list[date]:
    """Return the dates that the run's data may have if release 2 prepared it, the likeliest first.

    Release 2 took the local date of each launch, and recorded neither that date nor the time zone.
    """
    if not (run_dir / EVENTS_FILE).exists():
        return []
    launched_at = trained_at = None
    for event in read_events(run_dir):
        if event["event"] == "job_started":
            launched_at = event.get("time")
        elif event["event"] == "commit":
            trained_at = launched_at
    if trained_at is None:
        return []
    in_utc = datetime.fromtimestamp(trained_at, UTC).date()
    in_any_zone = [in_utc + timedelta(days=days) for days in (0, -1, 1)]
    return list(dict.fromkeys([date.fromtimestamp(trained_at), *in_any_zone]))


def _kept(run_dir: Path) -> list[Path]:
    return list((run_dir / _FOLDER).glob("????-??-??"))


def _add(run_dir: Path, day: date) -> None:
    try:
        (run_dir / _FOLDER).mkdir(parents=True, exist_ok=True)
        (run_dir / _FOLDER / day.isoformat()).touch()
    except OSError as error:
        raise ConfigError(
            f"The chat template's date cannot be kept in {run_dir} ({error.strerror}); set dump_folder to a "
            "folder that every host can write."
        ) from None
