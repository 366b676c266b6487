"""What an operator can ask of a live job, and its answer."""

from typing import NamedTuple

from torchtitan_monarch.errors import EXIT_BAD_INPUT, EXIT_COMPLETED, EXIT_FAILED
from torchtitan_monarch.ft.protocol.ledger import CommitIndex
from torchtitan_monarch.ft.protocol.messages import Message

MAX_REPLICAS = 4096


class ScaleRequest(Message, frozen=True, tag="Scale"):
    size: int


class DrainRequest(Message, frozen=True, tag="Drain"):
    """Names a replica or a host."""

    replica: int | None = None
    host: str | None = None


class SaveBaseline(NamedTuple):
    """The job's newest commit at the time that a save was first asked for."""

    commit_index: CommitIndex
    step: int


class SaveRequest(Message, frozen=True, tag="Save"):
    after: SaveBaseline | None = None
    """When the request is repeated: what the first answer gave."""

    is_for_rollback: bool = False


class StopRequest(Message, frozen=True, tag="Stop"):
    pass


class RollbackRequest(Message, frozen=True, tag="Rollback"):
    step: int
    skips_data: bool = False
    id: str = ""
    """Of its order in the checkpoint folder. A request that is repeated keeps it."""

    was_accepted: bool = False


class AbandonRequest(Message, frozen=True, tag="Abandon"):
    """From the job itself, which has lost its run folder: save elsewhere, and fail."""

    detail: str


Request = ScaleRequest | DrainRequest | SaveRequest | StopRequest | RollbackRequest | AbandonRequest


class Answer(Message, frozen=True):
    detail: str
    exit_status: int = EXIT_COMPLETED
    is_pending: bool = False
    """This is not the last word, so the command repeats its request."""

    after: SaveBaseline | None = None

    @property
    def is_accepted(self) -> bool:
        return self.exit_status == EXIT_COMPLETED


def bad_input(detail: str) -> Answer:
    return Answer(detail=detail, exit_status=EXIT_BAD_INPUT)


def cannot(detail: str) -> Answer:
    """The request is sound, and may succeed at another time."""
    return Answer(detail=detail, exit_status=EXIT_FAILED)


def not_yet(detail: str) -> Answer:
    """The request is not accepted, but is likely to be in a moment."""
    return Answer(detail=detail, exit_status=EXIT_FAILED, is_pending=True)
