"""AMD's real HIP 7 and RCCL, from Debian experimental, and NVIDIA's real headers, from its wheel."""

import shlex
import shutil
import sys
from pathlib import Path

from lab_packages import APT, cached, extract, install, run

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def _fetch_rocm(folder: Path) -> None:
    install("debian-archive-keyring")
    run(*APT, "update")
    mirror = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()[0]
    state = folder / "apt"
    for name in ("lists/partial", "archives/partial"):
        (state / name).mkdir(parents=True)
    (state / "sources.list").write_text(
        "".join(
            f"deb [signed-by={KEYRING}] {mirror} {suite} main\n" for suite in ("unstable", "experimental")
        )
    )
    # This apt believes that nothing is installed, so it also fetches the newer glibc that they need.
    (state / "status").touch()
    settings = {
        "Dir::Cache": state,
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Etc::sourcelist": state / "sources.list",
        "Dir::Etc::sourceparts": "-",
    }
    apt = [*APT, *(f"--option={key}={value}" for key, value in settings.items())]
    run(*apt, "update")
    apt.append("--target-release=experimental")
    run(*apt, "install", "--download-only", "--no-install-recommends", "libamdhip64-7", "librccl1")
    run(*apt, "download", "libamdhip64-dev", cwd=state / "archives")
    extract(state / "archives", folder)
    shutil.rmtree(state)


def rocm_root() -> Path:
    return cached("rocm", _fetch_rocm)


def rocm_python(folder: Path) -> Path:
    """A launcher, written into `folder`, for this interpreter under the glibc that HIP needs.

    It names itself as the interpreter, so children started through `sys.executable` can load HIP too.
    """
    libraries = rocm_root() / "usr/lib/x86_64-linux-gnu"
    launcher = folder / "python"
    command = [
        libraries / "ld-linux-x86-64.so.2",
        *("--library-path", f"{libraries}:/usr/lib/x86_64-linux-gnu"),
        *("--argv0", launcher),
        Path(sys.executable).resolve(),
    ]
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    launcher.chmod(0o755)
    return launcher


def cuda_include() -> Path:
    def fetch(folder: Path) -> None:
        options = ("--disable-pip-version-check", "--no-deps", "--only-binary=:all:", f"--target={folder}")
        run(sys.executable, "-m", "pip", "install", *options, "nvidia-cuda-runtime>=13,<14")

    return next(cached("cuda-headers", fetch).rglob("cuda.h")).parent
