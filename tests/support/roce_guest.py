"""A qemu guest with Debian's kernel and its Soft-RoCE driver: real verbs, on a machine with no NIC.

The guest has no network card. Its root is this machine's, read-only, and one folder is shared.
"""

import shlex
import shutil
import subprocess
from pathlib import Path

from lab_packages import APT, cached, extract, install, run

MODULES = ("virtio_pci", "9pnet_virtio", "9p", "dummy", "crc32_generic", "ib_uverbs", "rdma_rxe")

INIT = """#!/busybox sh
mount() { /busybox mount "$@"; }
for module in /modules/*; do /busybox insmod "$module"; done
mount -t 9p -o trans=virtio,msize=524288,cache=loose,ro machine /root
mount -t proc none /root/proc
mount -t sysfs none /root/sys
mount -t devtmpfs none /root/dev
mount -t tmpfs none /root/run
/busybox mkdir /root/run/exchange /root/run/scratch /root/dev/shm
mount -t tmpfs none /root/dev/shm
mount -t 9p -o trans=virtio,msize=524288 exchange /root/run/exchange
/busybox chroot /root /bin/bash -e /run/exchange/script </root/dev/null >/root/run/exchange/output 2>&1
echo $? >/root/run/exchange/status
/busybox sync
/busybox poweroff -f
"""

# The address is one of those reserved for documentation, on an interface that leads nowhere.
SETUP = """
export PATH=/usr/sbin:/usr/bin HOME=/run/scratch TMPDIR=/run/scratch PYTHONDONTWRITEBYTECODE=1
ip link set lo up
ip link add fabric type dummy
ip address add 192.0.2.1/24 dev fabric
ip link set fabric mtu 4200 up
rdma link add rxe0 type rxe netdev fabric
ulimit -l unlimited
"""
EXCHANGE = Path("/run/exchange")
"""Where the guest sees the shared folder."""


def _build_boot_files(folder: Path) -> None:
    run(*APT, "update")
    depends = run("apt-cache", "depends", "linux-image-amd64").split()
    kernel = depends[depends.index("Depends:") + 1]
    run(*APT, "download", kernel, "busybox-static", cwd=folder)
    files, ramdisk = folder / "files", folder / "ramdisk"
    extract(folder, files)
    version = kernel.removeprefix("linux-image-")
    run("depmod", "--basedir", files, version)
    plan = run("modprobe", "--dirname", files, "--set-version", version, "--show-depends", "--all", *MODULES)
    in_order = dict.fromkeys(line.split()[1] for line in plan.splitlines() if line.startswith("insmod"))
    for name in ("modules", "root"):
        (ramdisk / name).mkdir(parents=True)
    for position, module in enumerate(in_order):
        shutil.copy(module, ramdisk / "modules" / f"{position:02}-{Path(module).name}")
    shutil.copy(files / "bin/busybox", ramdisk)
    (ramdisk / "init").write_text(INIT)
    (ramdisk / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(ramdisk)) for path in sorted(ramdisk.rglob("*")))
    run("cpio", "--create", "--format=newc", f"--file={folder / 'initrd'}", input=names, cwd=ramdisk)
    shutil.move(files / f"boot/vmlinuz-{version}", folder / "kernel")
    shutil.rmtree(files)
    shutil.rmtree(ramdisk)


def boot_files() -> Path:
    install("qemu-system-x86", "cpio", "kmod", "iproute2", "ibverbs-providers", "python3-pyverbs")
    return cached("soft-roce", _build_boot_files)


def run_in_guest(command: list[str], *, cwd: Path, exchange: Path, seconds: float) -> tuple[int, str]:
    """Boot, run the command with the device rxe0 up, and return its exit status and output."""
    boot = boot_files()
    (exchange / "script").write_text(f"{SETUP}cd {shlex.quote(str(cwd))}\n{shlex.join(command)}\n")
    qemu = [
        *("qemu-system-x86_64", "-nodefaults", "-no-reboot", "-nic", "none", "-display", "none"),
        *("-accel", "tcg", "-cpu", "max", "-m", "3G", "-serial", f"file:{exchange / 'console'}"),
        *("-kernel", boot / "kernel", "-initrd", boot / "initrd"),
        *("-append", "console=ttyS0 panic=-1 mitigations=off quiet"),
        *("-virtfs", "local,mount_tag=machine,path=/,readonly=on,security_model=none,multidevs=remap"),
        *("-virtfs", f"local,mount_tag=exchange,path={exchange},security_model=none"),
    ]
    run(*qemu, stdin=subprocess.DEVNULL, timeout=seconds)
    if not (exchange / "status").exists():
        raise RuntimeError(f"The guest crashed:\n{(exchange / 'console').read_text(errors='replace')}")
    return int((exchange / "status").read_text()), (exchange / "output").read_text(errors="replace")
