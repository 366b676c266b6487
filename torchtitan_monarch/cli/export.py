"""The `export` command: a run's model as a folder that `from_pretrained` loads."""

import os
import sys
from pathlib import Path

from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_FAILED, ConfigError
from torchtitan_monarch.store import descriptions
from torchtitan_monarch.store.control_folder import ControlFolder
from torchtitan_monarch.store.exports import ExportFolder, OpenCheckpoint, PrunedError
from torchtitan_monarch.store.folders import Checkpoint, folders_of
from torchtitan_monarch.store.lineage import Lineage

_MAX_CHECKPOINTS = 3


def main(run_dir: str, out_dir: str, step: int | None = None) -> int:
    """Export a checkpoint of the run, and return the exit status. Bad input raises `ConfigError`."""
    if not os.path.isdir(run_dir):
        raise ConfigError(f"{run_dir} is not a folder; name the run's dump_folder.")
    try:
        out = ExportFolder(out_dir)
        for _ in range(_MAX_CHECKPOINTS):
            try:
                print(_export(Path(run_dir), out, step))
                return EXIT_COMPLETED
            except PrunedError as error:
                print(f"note: {error}; looking again.", file=sys.stderr)
        raise OSError("the job removes its checkpoints faster than they are read; copy the run, or stop it")
    except OSError as error:
        print(f"error: nothing is exported: {error}", file=sys.stderr)
        return EXIT_FAILED


def _export(run_dir: Path, out: ExportFolder, step: int | None) -> str:
    """Export the first sound candidate, and return the line for the user."""
    damage = []
    for checkpoint in _candidates(run_dir, step):
        description = _description(run_dir, checkpoint)
        origin = f"{checkpoint.id} {descriptions.digest(description)}"
        if out.holds(origin):
            return f"{out} holds step {checkpoint.step} already."
        with OpenCheckpoint(checkpoint) as opened:
            if problem := opened.find_damage():
                damage.append(f"{checkpoint.path} is damaged ({problem})")
                print(f"note: {damage[-1]}.", file=sys.stderr)
                continue
            # Torch takes seconds to import, and so far nothing has needed it.
            from torchtitan_monarch.hf_models import writing

            with out.replacing(origin, checkpoint.step) as draft:
                writing.write(opened, description, draft)
                if not writing.has_tokenizer(draft):
                    print("note: the run's tokenizer has no files, so none is exported.", file=sys.stderr)
        return f"Step {checkpoint.step} is exported to {out}."
    raise ConfigError(f"{damage[0]}. Restore it from a backup, or name another with --step.")


def _candidates(run_dir: Path, step: int | None) -> list[Checkpoint]:
    """Return the checkpoints to try, newest first. A rollback counts from the moment of its order."""
    config = ControlFolder(run_dir).checkpointing()
    folders = folders_of(config)
    found = Lineage(folders, config)
    root = folders[0].root
    ours = [each for each in found.history if each.owner == "us"]
    if step is None:
        step = found.ordered_step
    if step is not None and (named := [each for each in found.at_step(step) if each.owner == "us"]):
        return named
    if step is None and ours:
        return ours
    if ours:
        steps = sorted({each.step for each in ours})
        raise ConfigError(f"There is no checkpoint of step {step}; {root} has steps {steps}.")
    if found.all:
        raise ConfigError(
            f"{root} has only checkpoints that were written without fault tolerance. TorchTitan exports "
            "those, with checkpoint.last_save_in_hf."
        )
    if not (run_dir / "events.jsonl").exists():
        raise ConfigError(f"{run_dir} is not a run's folder; name the run's dump_folder.")
    raise ConfigError(
        f"There is no checkpoint in {root}. If the job is live, run `torchtitan-monarch save` first. "
        "A job keeps its final weights only with checkpoint.enable."
    )


def _description(run_dir: Path, checkpoint: Checkpoint) -> Path:
    if (description := descriptions.find(run_dir, checkpoint.epoch)) is None:
        raise ConfigError(
            f"{run_dir} has no record of its model's config, as is so for a run of an older version. Run the "
            "job's own command again, which writes one as it starts and trains a finished run no further."
        )
    if refusal := descriptions.naming_in(description).refusal:
        raise ConfigError(f"{run_dir} cannot be exported: {refusal}.")
    return description
