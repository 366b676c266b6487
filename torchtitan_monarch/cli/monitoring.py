"""These commands only read a run's events and logs: `status`, `report` and `logs`."""

import argparse


def show_status(arguments: argparse.Namespace) -> int:
    from torchtitan_monarch.observe import status

    if arguments.check:
        return status.check(arguments.run_dir, arguments.json)
    return status.main(arguments.run_dir, arguments.json)


def write_report(arguments: argparse.Namespace) -> int:
    from torchtitan_monarch.observe import report

    return report.main(arguments.run_dir, arguments.baseline)


def print_logs(arguments: argparse.Namespace) -> int:
    from torchtitan_monarch.observe import logs

    return logs.main(arguments.run_dir, arguments.replica, arguments.follow)
