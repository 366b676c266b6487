"""These commands act on a run: `scale`, `drain`, `save`, `stop`, `rollback` and `export`.

They reach a live job through files in the run's control folder, and open no port.
"""

import argparse
from typing import TYPE_CHECKING

from torchtitan_monarch.errors import ConfigError

if TYPE_CHECKING:
    from torchtitan_monarch.ft.protocol.roster.requests import Request


def scale(arguments: argparse.Namespace) -> int:
    from torchtitan_monarch.ft.protocol.roster import requests

    if not 1 <= arguments.size <= requests.MAX_REPLICAS:
        limits = f"give 1 to {requests.MAX_REPLICAS}, or use `stop` to end the job"
        raise ConfigError(f"{arguments.size} is out of range; {limits}.")
    return _send(arguments.run_dir, requests.ScaleRequest(size=arguments.size))


def drain(arguments: argparse.Namespace) -> int:
    from torchtitan_monarch.ft.protocol.roster import requests

    return _send(arguments.run_dir, requests.DrainRequest(replica=arguments.replica, host=arguments.host))


def stop(arguments: argparse.Namespace) -> int:
    from torchtitan_monarch.ft.protocol.roster import requests

    return _send(arguments.run_dir, requests.StopRequest())


def _send(run_dir: str, request: "Request") -> int:
    """Send a request to the live job, print the job's answer, and return the exit status."""
    from torchtitan_monarch.ft.roster.request_client import RequestClient

    command = RequestClient(run_dir)
    return command.run(lambda: command.ask(request))


def save(arguments: argparse.Namespace) -> int:
    from torchtitan_monarch.ft.roster import request_client
    from torchtitan_monarch.ft.roster.request_client import RequestClient

    command = RequestClient(arguments.run_dir)
    return command.run(lambda: request_client.save(command))


def rollback(arguments: argparse.Namespace) -> int:
    from torchtitan_monarch.cli.rollback import roll_back
    from torchtitan_monarch.ft.roster.request_client import RequestClient

    command = RequestClient(arguments.run_dir)
    return command.run(lambda: roll_back(command, arguments.to, skips_data=arguments.skip_data))


def export(arguments: argparse.Namespace) -> int:
    from torchtitan_monarch.cli.export import main

    return main(arguments.run_dir, arguments.out_dir, arguments.step)
