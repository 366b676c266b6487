"""The date that a run gives to a chat template, such as Llama 3.2's, that writes today's.

The date becomes part of every conversation's tokens. If it followed the clock, the data would change at
midnight and from one time zone to the next, and no replica could return to its place in it.
"""

from datetime import UTC, date, datetime
from pathlib import Path

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.observe.events import read_events
from torchtitan_monarch.store import upgrade
from torchtitan_monarch.store.events import EVENTS_FILE

# The date is the name of an empty file in this folder, so a host that starts beside another never reads half.
_FOLDER = "chat-date"


def today() -> date:
    return datetime.now(UTC).date()


def of_run(run_dir: Path) -> date:
    """Return the run's date. The first call for a run chooses it."""
    if not _kept(run_dir):
        earlier = unrecorded(run_dir)
        _add(run_dir, earlier[0] if earlier else today())
    return date.fromisoformat(min(_kept(run_dir)).name)


def replace(run_dir: Path, day: date) -> None:
    """Give the run the date of a checkpoint that it goes on from."""
    _add(run_dir, day)
    for path in _kept(run_dir):
        if path.name != day.isoformat():
            path.unlink(missing_ok=True)


def unrecorded(run_dir: Path) -> list[date]:
    """Return the dates that the run's data may have if it trained and recorded none, the likeliest first."""
    if not (run_dir / EVENTS_FILE).exists():
        return []
    return upgrade.unrecorded_chat_dates(read_events(run_dir))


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
