"""What the cluster labs install, once, into the labs' cache."""

import hashlib
import io
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

from lab_packages import APT, cached, extract, install, run

IMAGE = "localhost/lab:1"


def slurm_root(release: str) -> Path:
    """A Debian tree with SLURM: 24.11 in trixie, and 22.05 in bookworm."""

    def fill(folder: Path) -> None:
        install("debootstrap", "debian-archive-keyring")
        mirror = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()[0]
        daemons = ["slurmctld", "slurmd", "slurm-client", "munge"]
        for_python = ["libffi8", "libsqlite3-0", "libexpat1", "libstdc++6", "libgomp1", "openssl"]
        options = ["--variant=minbase", f"--include={','.join(daemons + for_python)}"]
        run("unshare", "--mount", "debootstrap", *options, release, folder / "root", mirror.rstrip("/"))

    return cached(f"slurm-{release}", fill) / "root"


def kubernetes_tools() -> Path:
    """A folder with the control plane in `env`, the container runtime in `deb`, and `image.tar`."""

    def fill(folder: Path) -> None:
        if not shutil.which("micromamba"):
            raise RuntimeError("The Kubernetes lab takes its servers from conda-forge; install micromamba.")
        install("openssl", "libseccomp2")
        run(*APT, "update")
        run(
            *APT,
            "download",
            "containerd",
            "runc",
            "containernetworking-plugins",
            "busybox-static",
            cwd=folder,
        )
        extract(folder, folder / "deb")
        run(
            *("micromamba", "create", "--yes", "--quiet", "--root-prefix", folder / "mamba"),
            *("--prefix", folder / "env", "--override-channels", "--channel", "conda-forge"),
            *("kubernetes-server=1.34", "kubernetes-client=1.34", "etcd"),
        )
        shutil.rmtree(folder / "mamba")
        (folder / "image.tar").write_bytes(_image((folder / "deb/bin/busybox").read_bytes()))

    return cached("kubernetes", fill)


def skypilot_python() -> Path:
    """An interpreter with SkyPilot, whose pins conflict with TorchTitan's."""

    def fill(folder: Path) -> None:
        run(sys.executable, "-m", "venv", folder / "venv")
        environ = {**os.environ, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        run(folder / "venv/bin/pip", "install", "--no-compile", "skypilot[kubernetes]", env=environ)

    return cached("skypilot", fill) / "venv/bin/python"


def _image(busybox: bytes) -> bytes:
    """A Docker archive that holds a sleeper for the pod sandbox, and expects the host's /usr as a volume."""
    links = {name: f"usr/{name}" for name in ("bin", "sbin", "lib", "lib64")}
    layer = _tar({"busybox": busybox, "etc/passwd": b"root:x:0:0::/tmp:/bin/sh\n", "tmp": None, **links})
    config = {
        "os": "linux",
        "architecture": "amd64",
        "config": {"Cmd": ["/busybox", "sleep", "inf"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"RepoTags": [IMAGE], "Config": "config.json", "Layers": ["layer.tar"]}]
    documents = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    return _tar({"layer.tar": layer, **documents})


def _tar(entries: dict[str, bytes | str | None]) -> bytes:
    """Bytes make a file, a string a link, and None a folder."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in entries.items():
            entry = tarfile.TarInfo(name)
            entry.mode = 0o755
            if isinstance(content, bytes):
                entry.size = len(content)
            elif content is None:
                entry.type, entry.mode = tarfile.DIRTYPE, 0o1777
            else:
                entry.type, entry.linkname = tarfile.SYMTYPE, content
            archive.addfile(entry, io.BytesIO(content) if isinstance(content, bytes) else None)
    return buffer.getvalue()
