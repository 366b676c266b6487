"""`python -m torchtitan_monarch.launcher.host ADDRESS`: a Monarch worker, on which replicas are spawned."""

import argparse
import os
import sys
import threading

from torchtitan_monarch.launcher import monarch_settings, processes


def _die_with_stdin() -> None:
    sys.stdin.buffer.read()
    processes.kill_tree(processes.identify(os.getpid()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="tcp://HOST:PORT or ipc://PATH")
    parser.add_argument(
        "--lifeline", action="store_true", help="end every process when standard input closes"
    )
    arguments = parser.parse_args()
    monarch_settings.apply()
    from monarch.actor import run_worker_loop_forever

    if arguments.lifeline:
        threading.Thread(target=_die_with_stdin, daemon=True).start()
    run_worker_loop_forever(address=arguments.address, ca="trust_all_connections")


if __name__ == "__main__":
    main()
