"""With the flag on, each field of TorchTitan's config is honoured, or refused by name.

When a release of TorchTitan adds a field, find the code that reads it. If a replica runs that code as plain
TorchTitan does, list the field under `[run_by_torchtitan]` in `settings_0_4.toml`. Otherwise make the job
honour the field or refuse it.
"""

import ast
import dataclasses
import re
import tomllib
import typing
from pathlib import Path

import pytest
from config_files import by_release
from titan_source import source_files

from torchtitan_monarch import plugin
from torchtitan_monarch.adapters.titan.upstream import Trainer
from torchtitan_monarch.config_registry import load
from torchtitan_monarch.errors import ConfigError

pytestmark = pytest.mark.main

LISTED = tomllib.loads(
    Path(__file__).with_name(by_release("settings_0_4.toml", "settings_0_3.toml")).read_text()
)
# A model's other configs give only its shape. `test_reductions.py` watches what its layers share among ranks.
TRAINING_PARTS_OF_MODELS = re.compile(r"\w*(Trainer|Validator|Runtime|Loss|MoE|Router|BaseModel)\.Config")


def fields_reached_from(annotation, seen):
    """Yield the fields of each dataclass that an annotation names, however deep or optional."""
    for argument in typing.get_args(annotation):
        yield from fields_reached_from(argument, seen)
    is_config = dataclasses.is_dataclass(annotation) and annotation.__module__.startswith("torchtitan.")
    if not is_config or annotation in seen:
        return
    seen.add(annotation)
    hints = typing.get_type_hints(annotation)
    for field in dataclasses.fields(annotation):
        owner = next(each for each in annotation.__mro__ if field.name in each.__annotations__)
        yield f"{owner.__qualname__}.{field.name}"
        yield from fields_reached_from(hints[field.name], seen)


def fields_declared_in(scope, prefix=""):
    """Yield the fields of each config class in the source. This finds subclasses that we cannot import."""
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            yield from fields_declared_in(node, f"{prefix}{node.name}.")
        elif isinstance(node, ast.AnnAssign) and isinstance(scope, ast.ClassDef):
            is_config = any(name.endswith("Config") for name in (scope.name, *map(ast.unparse, scope.bases)))
            if is_config and "ClassVar" not in ast.unparse(node.annotation):
                yield prefix + node.target.id


def every_field():
    found = set(fields_reached_from(Trainer.Config, set()))
    for path, text in source_files():
        if not re.search(r"class \w*Config\b", text):
            continue
        is_of_model = path.startswith(
            ("models/", "quantization/", "components/quantization/", "overrides/", "config/transform")
        )
        declared = fields_declared_in(ast.parse(text))
        found |= {name for name in declared if not is_of_model or TRAINING_PARTS_OF_MODELS.match(name)}
    return found


def listed_under(heading):
    return {f"{owner}.{name}" for owner, names in LISTED[heading].items() for name in names.split()}


def test_every_field_is_listed_once():
    lists = [listed_under(heading) for heading in ("run_by_torchtitan", "run_by_the_job", "refused")]
    listed, found = set().union(*lists), every_field()
    assert sorted(found - listed) == [], "these are neither honoured nor refused"
    assert sorted(listed - found) == [], "TorchTitan no longer has these"
    assert len(listed) == sum(map(len, lists))


def with_flags(*flags):
    return lambda folder: load("quickstart", [f"--dump_folder={folder}", "--checkpoint.enable", *flags])


def with_own_checkpointer(folder):
    from torchtitan.components.checkpointer import CheckpointManager

    class UploadingCheckpointer(CheckpointManager):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(CheckpointManager.Config):
            pass

        def save(self, curr_step, last_step=False):
            raise NotImplementedError

    config = with_flags()(folder)
    own = UploadingCheckpointer.Config(**by_release({}, {"enable": True}))
    setattr(config, by_release("checkpointer", "checkpoint"), own)
    return config


# For each refused field, a config with a value that is refused, and the words that must name it.
REFUSALS = {
    "BaseCheckpointManager.Config.exclude_from_loading": (
        with_flags("--checkpoint.exclude_from_loading", '["lr_scheduler"]'),
        "exclude_from_loading",
    ),
    "BaseCheckpointManager.Config.folder": (
        with_flags("--checkpoint.folder", "s3://b/c"),
        "checkpoint.folder",
    ),
    "Trainer.Config.dump_folder": (with_flags("--dump_folder", "s3://b/run"), "dump_folder"),
    by_release("Trainer.Config", "BaseCheckpointManager.Config") + ".create_seed_checkpoint": (
        with_flags(by_release("--create_seed_checkpoint", "--checkpoint.create_seed_checkpoint")),
        "create_seed_checkpoint",
    ),
    by_release("CommConfig.backend", "CommConfig.mode"): (
        with_flags(*by_release(("--comm.backend", "fake"), ("--comm.mode", "fake_backend"))),
        by_release("comm.backend", "comm.mode"),
    ),
    by_release("TrainingEngine.Config.checkpointer", "Trainer.Config.checkpoint"): (
        with_own_checkpointer,
        "checkpoint.*UploadingCheckpointer",
    ),
}


@pytest.mark.parametrize("field", sorted(listed_under("refused")))
def test_each_refusal_names_its_setting(field, tmp_path):
    make_config, words = REFUSALS[field]
    config = make_config(tmp_path)
    with pytest.raises(ConfigError, match=words):
        plugin.validate(config)


def test_checkpoint_settings_that_the_trainer_changes_are_refused(new_job):
    """The controller has read them by then. An override changes them at the same point."""
    job = new_job(
        base={"module": "parity_recipe", "config": "late_interval"}, fault_tolerance={"num_replicas": 1}
    )
    assert "checkpoint.interval" in job.start().finish(2).output
