"""`python -m torchtitan_monarch.launcher.host` offers this host to a controller.

With `--listen` or `--call` the process is a daemon. With an address it is a Monarch worker, which a daemon or
the local scheduler starts.
"""

import argparse
import os
import re
import signal
import socket
import sys
import traceback
from pathlib import Path

from torchtitan_monarch import background
from torchtitan_monarch.access.secret_files import user_secret_path
from torchtitan_monarch.chaos.faults import HOST_PID
from torchtitan_monarch.config.clusters import DAEMON_PORT, split_host
from torchtitan_monarch.errors import EXIT_BAD_INPUT, EXIT_STOPPED, ConfigError
from torchtitan_monarch.ft.memory.server import CopyStoreServer
from torchtitan_monarch.launcher import monarch_access, monarch_settings, processes
from torchtitan_monarch.launcher.host import copy_store, rank_main
from torchtitan_monarch.launcher.host.pid_folder import PidFolder
from torchtitan_monarch.launcher.patches import monarch_sockets


def _die_with_stdin(grace_seconds: float, copies: CopyStoreServer | None) -> None:
    """End this worker and its processes once its parent is gone, after the ranks and the store have saved."""
    sys.stdin.buffer.read()
    if grace_seconds:
        ranks = PidFolder.of(os.environ)
        ranks.wait_for_ranks(grace_seconds)
        ranks.kill()
    try:
        if copies is not None and copies.store is not None:
            copies.store.save_if_roster_is_dead()
    except Exception:
        traceback.print_exc()
    processes.kill_tree(processes.identify(os.getpid()))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m torchtitan_monarch.launcher.host",
        description="Offer this host to a controller. Whoever holds its secret can run code as you.",
    )
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument(
        "--listen", metavar="HOST[:PORT]", help=f"serve one controller at a time; default port {DAEMON_PORT}"
    )
    mode.add_argument("--call", metavar="HOST:PORT", help="serve the controller there, once")
    mode.add_argument(
        "address", nargs="?", help="be a job's Monarch worker, as a daemon or a controller asks"
    )
    parser.add_argument(
        "--secret-file", metavar="FILE", type=Path, help=f"the controller's; by default {user_secret_path()}"
    )
    parser.add_argument(
        "--idle-seconds", type=float, help="with --listen: exit when dismissed, or unused for this long"
    )
    parser.add_argument("--ticket", default="", help="with --call: the request that this host is for")
    parser.add_argument("--rack", help="this host's rack; its memory copies then go to another, if possible")
    parser.add_argument("--name", default=socket.gethostname(), help="with --call: this host's name")
    parser.add_argument(
        "--lifeline", action="store_true", help="as a worker: end every process when standard input closes"
    )
    # Only the local scheduler passes this: how long the ranks may take to end once the lifeline has closed.
    parser.add_argument("--grace-seconds", type=float, default=0.0, help=argparse.SUPPRESS)
    parser.add_argument("--outlast-sigterm", action="store_true", help="as a worker: leave it to the ranks")
    return parser


def _run_worker(arguments: argparse.Namespace) -> None:
    if not re.match(r"([^/]*@)?(tls|ipc)://", arguments.address):
        raise ConfigError(
            f"Anyone could run code at {arguments.address}; start a daemon with --listen instead."
        )
    if arguments.outlast_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Its processes inherit this.
    monarch_settings.apply()
    os.environ.update(rank_main.worker_environment(), **{HOST_PID: str(os.getpid())})
    copies = None
    if (ranks := PidFolder.find(os.environ)) is not None:
        ranks.folder.mkdir(mode=0o700, exist_ok=True)
        monarch_access.keep_sockets_in(ranks.folder)
        copies = copy_store.serve()
    monarch_sockets.admit_only_this_user()
    from monarch.actor import run_worker_loop_forever

    if arguments.lifeline:
        background.keep_running("lifeline", lambda: _die_with_stdin(arguments.grace_seconds, copies))
    run_worker_loop_forever(address=arguments.address, ca="trust_all_connections")


def _run_daemon(arguments: argparse.Namespace) -> None:
    from torchtitan_monarch.launcher.host.daemon import HostDaemon

    daemon = HostDaemon(arguments.secret_file, arguments.rack)
    if arguments.listen is not None:
        daemon.listen(split_host(arguments.listen), arguments.idle_seconds)
    elif not daemon.call(split_host(arguments.call), arguments.ticket, arguments.name):
        sys.exit(EXIT_STOPPED)


def main() -> None:
    arguments = _parser().parse_args()
    try:
        if arguments.address:
            _run_worker(arguments)
        else:
            _run_daemon(arguments)
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
