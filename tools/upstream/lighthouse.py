"""`python -m ...lighthouse HOST:PORT`: the roster and the Lighthouse, for replicas under torchrun."""

import sys

from torchtitan_monarch.ft.runtime.torchrun.command import serve

if __name__ == "__main__":
    sys.exit(serve(sys.argv[1]))
