"""The `torchtitan-monarch` command. Each subcommand imports only what it needs."""

import argparse
import atexit
import gc
import logging
import os
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torchtitan_monarch.config.alerts import AlertsConfig
from torchtitan_monarch.errors import EXIT_BAD_INPUT, EXIT_COMPLETED, ConfigError
from torchtitan_monarch.version import __version__

_TRAIN_HELP = """\
Any setting of the file can be a flag, which wins over the file:
  --training.steps 100   --monarch.enable   --monarch.no-enable   --chaos.kinds kill,hang

Exit status: 0 finished, 2 bad input, 75 stopped with its state saved (run it again to resume), 1 failed."""

_LAUNCH_HELP = """\
It runs two replicas on this machine, in outputs/ under the script's name, unless told otherwise:
  --dump_folder DIR   --fault_tolerance.num_replicas 4   --monarch.procs_per_host 8

Exit status: 0 finished, 2 bad input, 75 stopped with its state saved (run it again to resume), 1 failed."""

_WAITING_HELP = "It waits until it is done. Exit status: 0 done, 2 bad input, 1 it cannot be done now."
_QUEUING_HELP = "It only queues its work. Exit status: 0 accepted, 2 bad input, 1 it cannot be done now."


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["train"] and not {"-h", "--help"} & set(words):
            return _train(words[1:])
        if words[:1] == ["launch"]:
            return _launch(words[1:])
        arguments = _parser().parse_args(words)
        return arguments.run(arguments)
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As after `| head`. Python would report it again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchtitan-monarch", description="Fault-tolerant TorchTitan training."
    )
    parser.add_argument("--version", action="version", version=__version__, help="show the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    # Only for --help: the settings of `train` depend on the recipe, so `_train` reads them itself.
    train = commands.add_parser(
        "train",
        help="run a training job",
        usage="%(prog)s CONFIG [--section.key VALUE ...] [--dry-run]",
        epilog=_TRAIN_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    train.add_argument("config", metavar="CONFIG", help="a TOML file, or a shipped one such as quickstart")
    train.add_argument("--dry-run", action="store_true", help="print the resolved job and start nothing")

    # Likewise: only the settings can tell a flag's value from the script.
    launch = commands.add_parser(
        "launch",
        help="run a training script of your own",
        usage="%(prog)s [--config FILE] [--section.key VALUE ...] [--dry-run] SCRIPT [ARGS ...]",
        epilog=_LAUNCH_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    launch.add_argument("script", metavar="SCRIPT", help="it gets all the words that follow it")
    launch.add_argument("--config", metavar="FILE", help="a TOML file of settings; flags win over it")
    launch.add_argument("--dry-run", action="store_true", help="print the resolved job and start nothing")

    status = commands.add_parser("status", help="show the state of a run")
    status.add_argument("run_dir", metavar="RUN_DIR", help="the run's dump_folder")
    status.add_argument("--json", action="store_true", help="print one JSON object")
    status.add_argument(
        "--check",
        action="store_true",
        help="for cron: say why and exit 1 if it has failed, stalled, is short or cannot save",
    )
    status.set_defaults(run=_status)

    report = commands.add_parser("report", help="write RUN_DIR/report.html")
    report.add_argument("run_dir", metavar="RUN_DIR", help="the run's dump_folder")
    report.add_argument("--baseline", metavar="RUN_DIR", help="another run to compare with")
    report.set_defaults(run=_report)

    logs = commands.add_parser("logs", help="print what the replicas and the job have logged")
    logs.add_argument("run_dir", metavar="RUN_DIR", help="the run's dump_folder")
    logs.add_argument("--replica", metavar="R", type=int, help="only this one, over all its attempts")
    logs.add_argument("--follow", "-f", action="store_true", help="go on printing until the job ends")
    logs.set_defaults(run=_logs)

    _add_operations(commands)

    export = commands.add_parser("export", help="write a run's model as a folder that from_pretrained loads")
    export.add_argument("run_dir", metavar="RUN_DIR", help="the run's dump_folder")
    export.add_argument("out_dir", metavar="OUT_DIR", help="the folder to make")
    export.add_argument("--step", metavar="N", type=int, help="the checkpoint's; by default the newest")
    export.set_defaults(run=_export)

    doctor = commands.add_parser("doctor", help="check this host's GPUs, NICs and libraries")
    doctor.add_argument("--json", action="store_true", help="print one JSON object")
    doctor.add_argument("--sysfs-root", metavar="DIR", help="read a captured /sys tree instead")
    doctor.add_argument(
        "--cluster",
        metavar="CONFIG [--section.key VALUE ...]",
        nargs=argparse.REMAINDER,
        help="take that job's hosts for a moment, and check them all instead; it comes last",
    )
    doctor.set_defaults(run=_doctor)

    lighthouse = commands.add_parser("lighthouse", help="serve the quorum for replicas under torchrun")
    lighthouse.add_argument(
        "--bind", metavar="HOST:PORT", default="127.0.0.1:29510", help="default %(default)s"
    )
    alerts = lighthouse.add_argument_group("alerts", "as in a controller's [monarch.alerts]")
    alerts.add_argument("--alert-webhook-file", metavar="FILE", help="it holds the URL to post alerts to")
    alerts.add_argument("--alert-command", metavar="'WORDS'", type=shlex.split, default=[], help="to run")
    for name, default in (("stall", AlertsConfig().stall_seconds), ("short", AlertsConfig().short_seconds)):
        alerts.add_argument(
            f"--alert-{name}-seconds", metavar="S", type=float, default=default, help="default %(default)g"
        )
    lighthouse.set_defaults(run=_lighthouse)

    migrate = commands.add_parser("migrate", help="print a TorchTitan 0.1 or 0.2 file in the native form")
    migrate.add_argument("file", metavar="OLD.toml", help="the file to translate; it is not changed")
    migrate.set_defaults(run=_migrate)
    return parser


def _add_operations(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    def add(name: str, help: str, epilog: str = _QUEUING_HELP) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=help, description=help, epilog=epilog)
        command.add_argument("run_dir", metavar="RUN_DIR", help="the run's dump_folder")
        command.set_defaults(run=_operate, operation=name)
        return command

    scale = add("scale", "change the number of a live job's replicas")
    scale.add_argument("size", metavar="N", type=int, help="the new number")
    drain = add("drain", "ready a replacement for a replica, and then let it go")
    target = drain.add_mutually_exclusive_group(required=True)
    target.add_argument("--replica", metavar="R", type=int, help="its number")
    target.add_argument("--host", metavar="H", help="all that runs on this host, as `status` names it")
    add("save", "have a live job save its next commit", _WAITING_HELP).set_defaults(run=_save)
    add("stop", "have a live job save and exit with status 75")
    rollback = add("rollback", "take a live or a stopped run back to a checkpoint", _WAITING_HELP)
    rollback.add_argument("--to", metavar="STEP", type=int, required=True, help="the checkpoint's step")
    rollback.add_argument("--skip-data", action="store_true", help="leave out the data read since then")
    rollback.set_defaults(run=_rollback)


@contextmanager
def _notes_only(print_notes: bool = True) -> Iterator[None]:
    """Show this package's warnings as notes, and hide TorchTitan's, which go to the root logger."""
    handler = logging.StreamHandler(sys.stderr) if print_notes else logging.NullHandler()
    handler.setFormatter(logging.Formatter("note: %(message)s"))
    root, ours = logging.getLogger(), logging.getLogger("torchtitan_monarch")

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
def _importing_torch() -> Iterator[None]:
    """Collections of what imports make find nothing, and would add a second to the start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # Or Triton's bindings report their objects as leaked, on the console.
        gc.enable()


def _split_config(words: list[str]) -> tuple[str, list[str]]:
    """CONFIG, which comes first or as 0.2's `--loading.config_file`, and the flags."""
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


def _train(words: list[str]) -> int:
    name, flags = _split_config([word for word in words if word != "--dry-run"])

    from torchtitan_monarch.adapters import versions
    from torchtitan_monarch.adapters.titan import workload
    from torchtitan_monarch.adapters.titan.config import loading
    from torchtitan_monarch.launcher.host import template

    is_dry_run = "--dry-run" in words
    # If torch is imported, a script has called `main`, and the template must hold none of its state.
    if not is_dry_run and "WORLD_SIZE" not in os.environ and "torch" not in sys.modules:
        with _importing_torch(), _notes_only(print_notes=False):
            loading.check_syntax(name, flags)
            versions.check()
            template.import_for_ranks(workload.preload_torchtitan)
        template.Template.fork_ahead()
    try:
        return _load_and_run(name, flags, is_dry_run=is_dry_run)
    finally:
        template.Template.discard_unused()


def _load_and_run(name: str, flags: list[str], *, is_dry_run: bool) -> int:
    from torchtitan_monarch import config_registry, plugin
    from torchtitan_monarch.launcher.host.template import Template

    with _importing_torch(), _notes_only():
        config = config_registry.load(name, flags)
        if is_dry_run:
            from torchtitan_monarch.config import render

            plugin.validate(config)
            config_registry.check_initial_checkpoint(config)
            print(render.resolved_job(config))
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


def _launch(words: list[str]) -> int:
    from torchtitan_monarch.adapters.pytorch import workload
    from torchtitan_monarch.cli.launch import ScriptLaunch
    from torchtitan_monarch.config.launch import script_index
    from torchtitan_monarch.launcher.host import template

    index = script_index(words)
    if {"-h", "--help"} & set(words[:index]):
        _parser().parse_args(["launch", "--help"])
    launch = ScriptLaunch([word for word in words[:index] if word not in ("--dry-run", "--")], words[index:])
    if "--dry-run" in words[:index]:
        print(launch.describe())
        return EXIT_COMPLETED
    workload.check_versions()
    if launch.job.monarch.scheduler == "local" and "torch" not in sys.modules:
        os.environ.setdefault("RUST_LOG", "WARN")  # TorchFT reads it as it is imported.
        with _importing_torch():
            template.import_for_ranks(workload.preload)
        template.Template.fork_ahead()
    try:
        return launch.run()
    finally:
        template.Template.discard_unused()


def _migrate(arguments: argparse.Namespace) -> int:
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
    with _notes_only(print_notes=False):
        config_registry.load(str(path))
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
    print(render.dumps(native), end="")
    return EXIT_COMPLETED


def _status(arguments: argparse.Namespace) -> int:
    from torchtitan_monarch.observe import status

    return (status.check if arguments.check else status.main)(arguments.run_dir, arguments.json)


def _report(arguments: argparse.Namespace) -> int:
    from torchtitan_monarch.observe import report

    return report.main(arguments.run_dir, arguments.baseline)


def _export(arguments: argparse.Namespace) -> int:
    from torchtitan_monarch.cli import export

    return export.main(arguments.run_dir, arguments.out_dir, arguments.step)


def _operate(arguments: argparse.Namespace) -> int:
    from torchtitan_monarch.ft.protocol.roster import requests
    from torchtitan_monarch.ft.roster.request_client import RequestClient

    request: requests.Request
    match arguments.operation:
        case "scale":
            if not 1 <= arguments.size <= requests.MAX_REPLICAS:
                limits = f"give 1 to {requests.MAX_REPLICAS}, or use `stop` to end the job"
                raise ConfigError(f"{arguments.size} is out of range; {limits}.")
            request = requests.ScaleRequest(size=arguments.size)
        case "drain":
            request = requests.DrainRequest(replica=arguments.replica, host=arguments.host)
        case _:
            request = requests.StopRequest()
    command = RequestClient(arguments.run_dir)
    return command.run(lambda: command.ask(request))


def _save(arguments: argparse.Namespace) -> int:
    from torchtitan_monarch.ft.roster.control.saving import save
    from torchtitan_monarch.ft.roster.request_client import RequestClient

    command = RequestClient(arguments.run_dir)
    return command.run(lambda: save(command))


def _rollback(arguments: argparse.Namespace) -> int:
    from torchtitan_monarch.cli.rollback import roll_back
    from torchtitan_monarch.ft.roster.request_client import RequestClient

    command = RequestClient(arguments.run_dir)
    return command.run(lambda: roll_back(command, arguments.to, skips_data=arguments.skip_data))


def _logs(arguments: argparse.Namespace) -> int:
    from torchtitan_monarch.observe import logs

    return logs.main(arguments.run_dir, arguments.replica, arguments.follow)


def _examine_cluster(arguments: argparse.Namespace) -> int:
    words = [word for word in arguments.cluster if word != "--json"]
    if not words or words[0].startswith("--") or arguments.sysfs_root:
        raise ConfigError("give a config and no --sysfs-root, as in: doctor --cluster job.toml")

    from torchtitan_monarch import config_registry, plugin

    with _importing_torch(), _notes_only():
        config = config_registry.load(words[0], words[1:])
    return plugin.examine_cluster(config, as_json=arguments.json or "--json" in arguments.cluster)


def _doctor(arguments: argparse.Namespace) -> int:
    from torchtitan_monarch.rocm import doctor

    if arguments.cluster is not None:
        return _examine_cluster(arguments)
    return doctor.main(arguments.json, arguments.sysfs_root)


def _lighthouse(arguments: argparse.Namespace) -> int:
    from torchtitan_monarch.launcher.torchrun import command

    alerts = AlertsConfig(
        webhook_file=arguments.alert_webhook_file,
        command=arguments.alert_command,
        stall_seconds=arguments.alert_stall_seconds,
        short_seconds=arguments.alert_short_seconds,
    )
    return command.serve(arguments.bind, alerts)
