"""These commands read a job's config: `train`, `launch` and `migrate`."""

import argparse
import atexit
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torchtitan_monarch.errors import EXIT_COMPLETED, ConfigError


def train(words: list[str]) -> int:
    """Run `train` with the words that follow it."""
    name, flags = _split_config([word for word in words if word != "--dry-run"])

    from torchtitan_monarch.adapters import versions
    from torchtitan_monarch.adapters.titan import workload
    from torchtitan_monarch.adapters.titan.config import loading
    from torchtitan_monarch.launcher.host import template

    is_dry_run = "--dry-run" in words
    # If torch is imported, a script has called `main`, and the template must hold none of its state.
    if not is_dry_run and "WORLD_SIZE" not in os.environ and "torch" not in sys.modules:
        with importing_torch(), notes_only(print_notes=False):
            loading.check_syntax(name, flags)
            versions.check()
            template.import_for_ranks(workload.preload_torchtitan)
        template.Template.fork_ahead()
    try:
        return _load_and_run(name, flags, is_dry_run=is_dry_run)
    finally:
        template.Template.discard_unused()


def _split_config(words: list[str]) -> tuple[str, list[str]]:
    """Return CONFIG and the flags. CONFIG comes first, or as TorchTitan 0.2's `--job.config_file`."""
    for index, word in enumerate(words):
        option, equals, value = word.partition("=")
        if option in ("--job.config_file", "--job.config-file"):
            if equals:
                return value, words[:index] + words[index + 1 :]
            if words[index + 1 :]:
                return words[index + 1], words[:index] + words[index + 2 :]
    if not words or words[0].startswith("--"):
        raise ConfigError("train needs a config before any flag, as in: torchtitan-monarch train quickstart")
    return words[0], words[1:]


def _load_and_run(name: str, flags: list[str], *, is_dry_run: bool) -> int:
    from torchtitan_monarch import config_registry, plugin
    from torchtitan_monarch.launcher.host.template import Template

    with importing_torch(), notes_only():
        config = config_registry.load(name, flags)
        if is_dry_run:
            from torchtitan_monarch.adapters.titan.config import loading

            config = plugin.with_sync_chosen(config)
            plugin.validate(config)
            config_registry.check_initial_checkpoint(config)
            print(loading.resolved_job(config))
            if config.fault_tolerance.sync_note:
                print(f"# {config.fault_tolerance.sync_note}")
            print("\n".join(f"# {line}".rstrip() for line in plugin.describe_launch(config).splitlines()))
            try:
                config_registry.check_files(config)
            except ConfigError as error:
                print(f"note: before it can run here: {error}", file=sys.stderr)
            return EXIT_COMPLETED
        config_registry.check_files(config)
    if not config.monarch.enable or config.monarch.scheduler != "local":
        Template.discard_unused()
    return plugin.run(config)


def split_script(words: list[str]) -> tuple[list[str], list[str]]:
    """Split the words after `launch` into its own flags, and the script with the script's arguments."""
    from torchtitan_monarch.config.launch import script_index

    index = script_index(words)
    return words[:index], words[index:]


def launch(flags: list[str], script: list[str]) -> int:
    """Run `launch` with the two parts that `split_script` gives."""
    from torchtitan_monarch.adapters.pytorch import workload
    from torchtitan_monarch.cli.launch import ScriptLaunch
    from torchtitan_monarch.launcher.host import template

    launch = ScriptLaunch([word for word in flags if word not in ("--dry-run", "--")], script)
    if "--dry-run" in flags:
        print(launch.describe())
        return EXIT_COMPLETED
    workload.check_versions()
    if launch.job.monarch.scheduler == "local" and "torch" not in sys.modules:
        os.environ.setdefault("RUST_LOG", "WARN")  # TorchFT reads it as it is imported.
        with importing_torch():
            template.import_for_ranks(workload.preload)
        template.Template.fork_ahead()
    try:
        return launch.run()
    finally:
        template.Template.discard_unused()


def migrate(arguments: argparse.Namespace) -> int:
    """Print a TorchTitan 0.1 or 0.2 file in the native form."""
    from torchtitan_monarch import config_registry
    from torchtitan_monarch.adapters.titan.compat import keys_0_2
    from torchtitan_monarch.config import files, overlay, render

    path = files.find(arguments.file)
    table = files.read(path)
    with overlay.naming(str(path)):
        if not keys_0_2.is_legacy(table):
            raise ConfigError("this is not a TorchTitan 0.1 or 0.2 file, with [model] name and no [base].")
        native, notes = keys_0_2.translate(table)
    # Only TorchTitan knows the keys of the tables that are carried over whole.
    with notes_only(print_notes=False):
        config_registry.load(str(path))
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
    print(render.dumps(native), end="")
    return EXIT_COMPLETED


@contextmanager
def notes_only(print_notes: bool = True) -> Iterator[None]:
    """Show this package's warnings as notes, and hide TorchTitan's, which go to the root logger."""
    handler = logging.StreamHandler(sys.stderr) if print_notes else logging.NullHandler()
    handler.setFormatter(logging.Formatter("note: %(message)s"))
    root = logging.getLogger()
    ours = logging.getLogger("torchtitan_monarch")

    def only_errors(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    root.addFilter(only_errors)
    ours.addHandler(handler)
    try:
        yield
    finally:
        root.removeFilter(only_errors)
        ours.removeHandler(handler)


@contextmanager
def importing_torch() -> Iterator[None]:
    """Pause the garbage collector, which would add a second to torch's import and find nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # Or Triton's bindings report their objects as leaked, on the console.
        gc.enable()
