"""Defines the arguments of every command, and names the function that runs each command."""

import argparse
import shlex
from collections.abc import Callable
from typing import TypeAlias

from torchtitan_monarch.cli import hosts, monitoring, operations, training
from torchtitan_monarch.config.alerts import AlertsConfig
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


_Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def build_parser() -> argparse.ArgumentParser:
    """Build the parser. The `run` attribute of its result is the function that runs the chosen command."""
    parser = argparse.ArgumentParser(
        prog="torchtitan-monarch", description="Fault-tolerant TorchTitan training."
    )
    parser.add_argument("--version", action="version", version=__version__, help="show the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    _add_training(commands)
    _add_monitoring(commands)
    _add_operations(commands)
    _add_hosts(commands)
    return parser


def _add_training(commands: _Commands) -> None:
    # Only for --help: the settings of `train` depend on the recipe, so the command reads them itself.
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

    migrate = commands.add_parser("migrate", help="print a TorchTitan 0.1 or 0.2 file in the native form")
    migrate.add_argument("file", metavar="OLD.toml", help="the file to translate; it is not changed")
    migrate.set_defaults(run=training.migrate)


def _add_monitoring(commands: _Commands) -> None:
    status = commands.add_parser("status", help="show the state of a run")
    status.add_argument("run_dir", metavar="RUN_DIR", help="the run's dump_folder")
    status.add_argument("--json", action="store_true", help="print one JSON object")
    status.add_argument(
        "--check",
        action="store_true",
        help="for cron: say why and exit 1 if it has failed, stalled, is short or cannot save",
    )
    status.set_defaults(run=monitoring.show_status)

    report = commands.add_parser("report", help="write RUN_DIR/report.html")
    report.add_argument("run_dir", metavar="RUN_DIR", help="the run's dump_folder")
    report.add_argument("--baseline", metavar="RUN_DIR", help="another run to compare with")
    report.set_defaults(run=monitoring.write_report)

    logs = commands.add_parser("logs", help="print what the replicas and the job have logged")
    logs.add_argument("run_dir", metavar="RUN_DIR", help="the run's dump_folder")
    logs.add_argument("--replica", metavar="R", type=int, help="only this one, over all its attempts")
    logs.add_argument("--follow", "-f", action="store_true", help="go on printing until the job ends")
    logs.set_defaults(run=monitoring.print_logs)


def _add_operations(commands: _Commands) -> None:
    def add(
        name: str, run: Callable[[argparse.Namespace], int], help: str, epilog: str = _QUEUING_HELP
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=help, description=help, epilog=epilog)
        command.add_argument("run_dir", metavar="RUN_DIR", help="the run's dump_folder")
        command.set_defaults(run=run)
        return command

    scale = add("scale", operations.scale, "change the number of a live job's replicas")
    scale.add_argument("size", metavar="N", type=int, help="the new number")

    drain = add("drain", operations.drain, "ready a replacement for a replica, and then let it go")
    target = drain.add_mutually_exclusive_group(required=True)
    target.add_argument("--replica", metavar="R", type=int, help="its number")
    target.add_argument("--host", metavar="H", help="all that runs on this host, as `status` names it")

    add("save", operations.save, "have a live job save its next commit", _WAITING_HELP)
    add("stop", operations.stop, "have a live job save and exit with status 75")

    rollback = add(
        "rollback", operations.rollback, "take a live or a stopped run back to a checkpoint", _WAITING_HELP
    )
    rollback.add_argument("--to", metavar="STEP", type=int, required=True, help="the checkpoint's step")
    rollback.add_argument("--skip-data", action="store_true", help="leave out the data read since then")

    export = commands.add_parser("export", help="write a run's model as a folder that from_pretrained loads")
    export.add_argument("run_dir", metavar="RUN_DIR", help="the run's dump_folder")
    export.add_argument("out_dir", metavar="OUT_DIR", help="the folder to make")
    export.add_argument("--step", metavar="N", type=int, help="the checkpoint's; by default the newest")
    export.set_defaults(run=operations.export)


def _add_hosts(commands: _Commands) -> None:
    doctor = commands.add_parser("doctor", help="check this host's GPUs, NICs and libraries")
    doctor.add_argument("--json", action="store_true", help="print one JSON object")
    doctor.add_argument("--sysfs-root", metavar="DIR", help="read a captured /sys tree instead")
    doctor.add_argument(
        "--cluster",
        metavar="CONFIG [--section.key VALUE ...]",
        nargs=argparse.REMAINDER,
        help="take that job's hosts for a moment, and check them all instead; it comes last",
    )
    doctor.set_defaults(run=hosts.doctor)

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
    lighthouse.set_defaults(run=hosts.lighthouse)
