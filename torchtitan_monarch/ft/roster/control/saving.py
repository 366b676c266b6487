"""The `save` command, which returns once its checkpoint is written."""

from torchtitan_monarch.ft.protocol.roster.requests import Answer, SaveBaseline, SaveRequest, cannot
from torchtitan_monarch.ft.roster.request_client import NoJobError, RequestClient
from torchtitan_monarch.store.folders import SET_ASIDE, Checkpoint, folders_of, inspect
from torchtitan_monarch.store.lineage import Lineage
from torchtitan_monarch.store.settings import CheckpointSettings


def save(command: RequestClient, *, is_for_rollback: bool = False) -> Answer:
    """Raises `NoJobError` if no job has taken the request."""
    after: SaveBaseline | None = None

    def ask() -> Answer:
        nonlocal after
        answer = command.ask(SaveRequest(after=after, is_for_rollback=is_for_rollback))
        after = answer.after or after
        return answer

    try:
        answer = command.repeat(ask)
    except NoJobError:
        if after is None or is_for_rollback:
            raise
        answer = cannot("The job ended before it had saved.")
    if after is None or is_for_rollback:
        return answer
    # A job that has ended or gone back may have saved first, and only the disk knows that.
    if (checkpoint := _find(command.folder.checkpointing(), after)) is not None:
        return Answer(detail=f"Step {checkpoint.step} is saved in {checkpoint.path}")
    return answer


def _find(config: CheckpointSettings, after: SaveBaseline) -> Checkpoint | None:
    """The first checkpoint after that commit, or else one of the commit itself."""
    folders = folders_of(config)
    found = [each for each in Lineage(folders, config).history if each.manifest]
    aside = (inspect(path) for folder in folders for path in folder.root.glob(f"{SET_ASIDE}/*/step-*"))
    found += [each for each in aside if each.epoch >= after.commit_index.epoch]
    covering = [each for each in found if each.step >= after.step]
    return min(covering, key=lambda each: (each.step == after.step, each.step), default=None)
