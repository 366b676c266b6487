"""`python -m torchtitan_monarch`, which is also what torchrun can start."""

import sys

from torchtitan_monarch.cli import main

if __name__ == "__main__":
    sys.exit(main())
