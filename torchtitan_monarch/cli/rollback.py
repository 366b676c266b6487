"""The `rollback` command checks the target, saves the newest state, and goes back.

A live job goes back by starting its replicas again. If there is no job, or if it ends before it has gone
back, the command does the same work in the checkpoint folder itself.
"""

import contextlib
import secrets
from pathlib import Path

from msgspec.structs import replace

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol.roster.requests import Answer, RollbackRequest, cannot, not_yet
from torchtitan_monarch.ft.roster.request_client import NoJobError, RequestClient, save
from torchtitan_monarch.launcher.controller.run_lock import RunLock
from torchtitan_monarch.launcher.schedulers import local_record
from torchtitan_monarch.launcher.torchrun.peers import has_live_replicas
from torchtitan_monarch.observe.events import EventLog, read_events, schema_of, text
from torchtitan_monarch.observe.trained_data import data_after
from torchtitan_monarch.observe.wording import count
from torchtitan_monarch.store import events, rollback, run_folder
from torchtitan_monarch.store.files import note_progress
from torchtitan_monarch.store.folders import Checkpoint

# To leave data out, the job reads all the run's events.
_ORDER_SECONDS = 300.0
_BUSY = "The run has {who} that takes no commands. It is starting, ending or paused."


def roll_back(client: RequestClient, step: int, *, skips_data: bool) -> Answer:
    """Take a run back to its checkpoint of `step`. No checkpoint is pruned meanwhile."""
    request = RollbackRequest(step=step, skips_data=skips_data, id=secrets.token_hex(4))
    with client.holding_pruning():
        return _Rollback(client, request).run()


class _Rollback:
    """Follows one request to its end, through a job that may start or end at any moment."""

    def __init__(self, client: RequestClient, request: RollbackRequest) -> None:
        """Raise `ConfigError` unless the run can go back to that step."""
        self._client = client
        self._request = request
        self._run_dir = client.folder.path.parent
        self._config = client.folder.checkpointing()
        self._target = rollback.find_target(self._config, request.step)
        if request.skips_data:
            data_after(self._config.run_dir, request.step)

    def run(self) -> Answer:
        with contextlib.suppress(NoJobError):
            saved = save(self._client, is_for_rollback=True)
            if not saved.is_accepted:
                return cannot(f"The job is not rolled back, because it must save first. {saved.detail}")
        answer = self._client.repeat(self._ask)
        if answer.is_accepted:
            return answer
        match rollback.state_of(self._config, self._request.id):
            case "carried out":
                return Answer(detail=f"The run has gone back to step {self._request.step}.")
            case "ordered":
                return cannot(f"{answer.detail} The run's next start from disk makes the rollback.")
        return answer

    def _ask(self) -> Answer:
        try:
            answer = self._client.ask(self._request, _ORDER_SECONDS)
        except NoJobError:
            return self._without_job()
        if answer.is_accepted:
            self._request = replace(self._request, was_accepted=True)
        return answer

    def _without_job(self) -> Answer:
        """Take the run folder's lock and go back here, unless some process of a job still uses the folder."""
        run_dir = self._run_dir
        busy = not_yet if self._client.has_met_job else cannot
        if has_live_replicas(run_dir):
            return busy(_BUSY.format(who="a replica"))
        try:
            lock = RunLock(run_dir, "rollback")
        except ConfigError as error:
            return cannot(str(error)) if error.__cause__ else busy(_BUSY.format(who="a controller"))
        with contextlib.ExitStack() as stack:
            stack.callback(lock.release)
            if local_record.has_orphans(run_dir):
                return not_yet("The replicas of a controller that was killed are still saving.")
            if run_folder.original_of(run_dir) is not None:
                run_folder.claim(run_dir)
            return self._carry_out()

    def _carry_out(self) -> Answer:
        config = self._config
        request = self._request
        state = rollback.state_of(config, request.id)
        if state == "carried out":
            return Answer(detail=f"The run has gone back to step {request.step}.")
        if state == "absent" and request.was_accepted:
            return cannot(rollback.REPLACED)
        if self._target.id not in [each.id for each in rollback.checkpoints_at(config, request.step)]:
            return cannot(f"{self._target.path} has changed since it was checked; run the command again.")
        if state == "absent":
            skipped = data_after(config.run_dir, request.step) if request.skips_data else ()
            rollback.order(config, request.step, skipped, request.id)
        moved = rollback.carry_out(config, self._target)
        self._record(moved, is_new=state == "absent" or not self._is_recorded())
        aside = f" {count(len(moved), 'checkpoint')} went to {moved[0][1].parent}." if moved else ""
        skip = ", and leave out the data that it had read since" if request.skips_data else ""
        return Answer(detail=f"The run will resume from step {request.step}{skip}.{aside}")

    def _is_recorded(self) -> bool:
        """Return whether the job that took the order lived to write its event."""
        for event in read_events(self._run_dir):
            note_progress()
            if (
                schema_of(event) is events.RollbackEvent
                and text(event, events.RollbackEvent.id) == self._request.id
            ):
                return True
        return False

    def _record(self, moved: list[tuple[Checkpoint, Path]], *, is_new: bool) -> None:
        request = self._request
        with contextlib.closing(EventLog(self._run_dir)) as log:
            if is_new:
                log.emit(events.RollbackEvent(step=request.step, skip_data=request.skips_data, id=request.id))
            for _, path in moved:
                detail = f"the run was rolled back to step {request.step}"
                log.emit(events.CheckpointSetAsideEvent(path=str(path), detail=detail))
