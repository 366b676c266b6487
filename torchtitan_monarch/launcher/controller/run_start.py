"""What a controller does with its run folder before it takes a host."""

import contextlib
import dataclasses
from collections.abc import Iterator

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.controller.run_lock import STALE_SECONDS, RunLock
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.torchrun.peers import has_live_replicas
from torchtitan_monarch.store import run_folder
from torchtitan_monarch.store.folders import folders_of, is_outside, try_storage
from torchtitan_monarch.store.settings import CheckpointSettings


@contextlib.contextmanager
def taking_run(job: Job, checkpointing: CheckpointSettings) -> Iterator[tuple[Job, list[str]]]:
    """Lock the run, give it an identity and try its storage. Yields the job, which has it, and warnings."""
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
