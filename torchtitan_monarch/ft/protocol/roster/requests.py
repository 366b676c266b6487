"""An operator's command sends a request to a live job, and gets an `Answer`.

Requests and answers travel as files in the run folder. So each has an explicit tag, and neither the tags nor
the fields' names may change: a command of one version should be understood by a job of another.
"""

from typing import NamedTuple

from msgspec import Struct, field

from torchtitan_monarch.errors import EXIT_BAD_INPUT, EXIT_COMPLETED, EXIT_FAILED
from torchtitan_monarch.ft.protocol.ledger import CommitIndex
from torchtitan_monarch.ft.protocol.messages import Message

MAX_REPLICAS = 4096


class ScaleRequest(Message, frozen=True, tag="Scale"):
    """Change the number of replicas."""

    size: int


class DrainRequest(Message, frozen=True, tag="Drain"):
    """Replace one replica, or every replica on one host."""

    replica: int | None = None
    host: str | None = None


class SaveBaseline(NamedTuple):
    """A save must be of a later commit than the job's newest at the first request, which is its baseline."""

    commit_index: CommitIndex
    step: int


class SaveRequest(Message, frozen=True, tag="Save"):
    """Save the next commit."""

    after: SaveBaseline | None = None
    """A repeated request carries the baseline that the first answer gave."""

    is_for_rollback: bool = False


class StopRequest(Message, frozen=True, tag="Stop"):
    """Save the next commit, and end the job."""


class RollbackRequest(Message, frozen=True, tag="Rollback"):
    """Start all replicas again from the checkpoint of this step."""

    step: int
    skips_data: bool = False
    id: str = ""
    """The id of its order in the checkpoint folder. A request that is repeated keeps it."""

    was_accepted: bool = False
    """The job has accepted this request before, perhaps under an earlier roster."""


class AbandonRequest(Message, frozen=True, tag="Abandon"):
    """Save elsewhere, and fail. The job asks this of itself when it has lost its run folder."""

    detail: str


Request = ScaleRequest | DrainRequest | SaveRequest | StopRequest | RollbackRequest | AbandonRequest


class RequestFile(Struct, frozen=True):
    """A request may outlast its job in the run folder, so the file names the servers that may obey it."""

    request: Request
    servers: tuple[str, ...] = field(name="desks")
    """The names of the request servers that were live when the file was written."""

    run: str | None = None
    """The id of the run that the folder held then."""


class Answer(Message, frozen=True, tag="Answer"):
    """The command prints `detail`, and exits with `exit_status`."""

    detail: str
    exit_status: int = EXIT_COMPLETED
    is_pending: bool = False
    """This answer is not final, so the command repeats its request."""

    after: SaveBaseline | None = None

    @property
    def is_accepted(self) -> bool:
        return self.exit_status == EXIT_COMPLETED


def bad_input(detail: str) -> Answer:
    """Refuse a request that is wrong in itself."""
    return Answer(detail=detail, exit_status=EXIT_BAD_INPUT)


def cannot(detail: str) -> Answer:
    """Refuse a request that is sound, and may succeed at another time."""
    return Answer(detail=detail, exit_status=EXIT_FAILED)


def not_yet(detail: str) -> Answer:
    """Put off a request that is likely to be accepted in a moment."""
    return Answer(detail=detail, exit_status=EXIT_FAILED, is_pending=True)
