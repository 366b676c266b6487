"""Fetching what a lab needs, once, into a cache outside the checkout. Debian on x86-64, as root."""

import fcntl
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torchtitan-monarch" / "labs"
APT = ("apt-get", "-qq", "-o", "APT::Sandbox::User=root", "-o", "DPkg::Lock::Timeout=300")


def run(*command: object, **options) -> str:
    """The command's output. If it fails, the error holds everything that it printed."""
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, errors="replace", **options)
    if result.returncode:
        raise RuntimeError(f"{' '.join(words)} exited {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.stdout


def cached(name: str, fill: Callable[[Path], None]) -> Path:
    """The cache folder `name`, which `fill` populates unless an earlier run finished doing so."""
    folder = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            (folder / "complete").touch()
    return folder


def require_debian_root() -> None:
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        raise RuntimeError("The labs install Debian packages; run them as root on Debian 12.")


def install(*packages: str) -> None:
    """Install on the host those of the packages that it lacks."""
    require_debian_root()
    listing = run("dpkg-query", "--show", "--showformat=${db:Status-Status} ${Package}\n").splitlines()
    if missing := [name for name in packages if f"installed {name}" not in listing]:
        run(*APT, "update")
        environ = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        run(*APT, "install", "--no-install-recommends", *missing, env=environ)


def extract(archives: Path, destination: Path) -> None:
    """Unpack and delete the .deb files in a folder. No maintainer script runs."""
    for archive in sorted(archives.glob("*.deb")):
        run("dpkg-deb", "--extract", archive, destination)
        archive.unlink()
