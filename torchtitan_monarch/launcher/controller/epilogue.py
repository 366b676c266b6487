"""A script's code after its loop. One replica runs it, and another if that one dies."""

from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_FAILED, EXIT_STOPPED
from torchtitan_monarch.ft.protocol.roster.state import JobResult, ReplicaEntry
from torchtitan_monarch.launcher.controller.context import ControllerContext
from torchtitan_monarch.launcher.controller.meshes import RankMesh
from torchtitan_monarch.store import events

_AGAIN = "Training is complete, and the same command runs the code after the loop again."


class Epilogue:
    def __init__(self, context: ControllerContext) -> None:
        self._context = context
        self.runner: str | None = None
        """The name of the replica that is to run it."""

        self.result: JobResult | None = None

    def tick(self, meshes: dict[str, RankMesh]) -> None:
        """Call it once training is complete, with the meshes that are alive."""
        state = self._context.roster.state
        able = [entry for name, entry in state.entries.items() if name in meshes and self._is_able(entry)]
        runner = next((entry for entry in able if entry.name == self.runner), None)
        if runner is not None and runner.failure is not None:
            self.result = JobResult(EXIT_FAILED, f"{_AGAIN} It has raised:\n{runner.failure.detail}")
        elif runner is not None and len(meshes[runner.name].done_ranks) == self._context.job.num_ranks:
            self.result = JobResult(EXIT_COMPLETED)
        elif state.stop is not None:
            self.result = JobResult(EXIT_STOPPED, f"The script has not run to its end. {_AGAIN}")
        elif runner is None:
            members = {entry.member: entry.name for entry in able if entry.member and not entry.failure}
            if not members:
                self.result = JobResult(EXIT_FAILED, f"No replica lived to the script's end. {_AGAIN}")
                return
            member, job = min(members), self._context.job
            self.runner, log = members[member], job.run_dir / job.log_path("", member)
            detail = f"Training is complete. Replica {member.slot} runs the rest of the script, into {log}"
            self._context.emit(events.NoteEvent(detail=detail))

    def _is_able(self, entry: ReplicaEntry) -> bool:
        """It has the final weights, and can be heard."""
        state = self._context.roster.state
        is_lost = entry.stall is not None and entry.stall.seconds > state.rules.outage_seconds
        has_closed = entry.status is not None and entry.status.ending == "completed"
        return has_closed and entry.commit_index == state.newest.commit_index and not is_lost
