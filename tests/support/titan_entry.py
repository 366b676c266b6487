"""`python -m torchtitan.train`, on a torch that is too old for TorchTitan 0.4 to import unpatched."""

import runpy

from torchtitan_monarch.adapters.titan import patches

if __name__ == "__main__":
    patches.install()
    runpy.run_module("torchtitan.train", run_name="__main__")
