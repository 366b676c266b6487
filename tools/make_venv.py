"""`make_venv.py FOLDER TORCH`: a development environment that keeps this Python's torch, if it has one."""

import importlib.util
import subprocess
import sys
import venv
from pathlib import Path


def main(folder: Path, torch_requirement: str) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"Python 3.11 or later is needed, and {sys.executable} is older. Run make with PYTHON=...")
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, with_pip=True, symlinks=True)
    pip = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    torch = importlib.util.find_spec("torch")
    if torch is not None and torch.origin is not None:
        site = Path(torch.origin).parent.parent
        own_site = next(folder.glob("lib/python*/site-packages"))
        if site.resolve() != own_site.resolve():
            (own_site / "users_torch.pth").write_text(f"{site}\n")
    probe = "import importlib.metadata as m; print(m.version('torch'))"
    found = subprocess.run([python, "-c", probe], capture_output=True, text=True).stdout.strip()
    # Pinned, so that pip reports a torch that is out of range instead of installing another.
    requirement = f"torch=={found}" if found else torch_requirement
    print(f"Setting up {folder} with {requirement}. This takes a few minutes, once.", flush=True)
    subprocess.run([*pip, requirement, "--editable", ".[dev]"], check=True)
    # TorchTitan's own entry point imports Triton. GPU builds of torch bring theirs, which must stay.
    if subprocess.run([python, "-c", "import triton"], capture_output=True).returncode:
        subprocess.run([*pip, "triton"], check=True)
    # Compiling only what a job imports takes a fraction of the time that pip would spend on everything.
    dry_run = [str(python), "-m", "torchtitan_monarch", "train", "quickstart", "--dry-run"]
    sys.exit(subprocess.run(dry_run, stdout=subprocess.DEVNULL).returncode)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
