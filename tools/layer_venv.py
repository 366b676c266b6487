"""`layer_venv.py FOLDER`: an environment with TorchTitan 0.3, laid over the one of this Python.

It holds only what differs, so it takes seconds to make and shares torch with the one below.
"""

import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

TORCHTITAN = "torchtitan>=0.3,<0.4"
# Only TorchTitan 0.4 brings these, so nothing that runs on 0.3 may need them.
HIDDEN = ("attn_gym", "renderers", "torch_remat", "torchtitan_recipes")
COMMANDS = ("torchtitan-monarch", "torchrun", "pytest")


def main(folder: Path) -> None:
    venv.create(folder, symlinks=True, clear=True)
    python = folder / "bin" / "python"
    site = next(folder.glob("lib/python*/site-packages"))
    # `addsitedir` follows the .pth files there too, which lead to this package and to a user's torch.
    (site / "below.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")

    pip = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    subprocess.run([*pip, "--no-deps", TORCHTITAN], check=True)
    (torchtitan,) = metadata.distributions(name="torchtitan", path=[str(site)])
    requirements = map(Requirement, torchtitan.requires or ())
    wanted = [str(requirement) for requirement in requirements if requirement.marker is None]
    subprocess.run([*pip, "--no-warn-conflicts", *wanted], check=True)
    (site / "hidden.pth").write_text(f"import sys; sys.modules.update(dict.fromkeys({HIDDEN!r}))\n")

    for name in COMMANDS:
        (entry,) = set(metadata.entry_points(group="console_scripts", name=name))
        code = f"import sys\nfrom {entry.module} import {entry.attr}\nsys.exit({entry.attr}())\n"
        script = python.with_name(name)
        script.write_text(f"#!{python}\n{code}")
        script.chmod(0o755)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
