"""Real jobs, with a stranger at every socket on which they listen."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
import strangers
from audit import audit
from cluster_drills import HOST
from jobs import CLI
from operating import command, start_lighthouse

from torchtitan_monarch import __version__, net
from torchtitan_monarch.access import gate, secret_files
from torchtitan_monarch.launcher import monarch_access

SECURITY = Path(__file__).parents[2] / "docs/security.md"
GATE = 8
TABLES = {"gates": [GATE], "training": {"steps": 24}, "checkpoint": {"enable": True, "interval": 12}}

# Under a controller the job's secret is only in memory, so the recipe gives it away.
TELLTALE = """
from pathlib import Path
from paced_recipe import tiny
from torchtitan_monarch.launcher.job import Job

def tell(job, *arguments, make=Job.__init__, **keywords):
    make(job, *arguments, **keywords)
    Path(__file__).with_name("told").write_text(job.token)

Job.__init__ = tell
"""


def start_telltale(new_job, **tables):
    job = new_job(base={"module": "telltale"}, **TABLES, **tables)
    (job.folder / "telltale.py").write_text(TELLTALE)
    return job


def check_sockets(job):
    """Each one refuses a stranger, or has a row in the docs. Returns the TCP listeners' kinds."""
    for replica in (0, 1):
        job.wait_for("commit", replica=replica, step=GATE)
    tcp, unix = strangers.listeners(job.processes())
    assert all(name.startswith("@") or strangers.is_in_private_folder(name) for name in unix)
    stores = [name for name in unix if name.endswith("/copies")]
    assert len(stores) == (0 if job.process is None else 2), "without torchrun's agent there is no store"
    if os.geteuid() == 0:
        assert set(strangers.try_as_another_user(sorted(unix)).values()) <= {"refused"}

    kinds = strangers.classify(tcp)
    open_rows = SECURITY.read_text().partition("## Ports that cannot check a secret")[2].partition("\n## ")[0]
    for address, kind in kinds.items():
        assert address.startswith(f"{net.LOOPBACK}:")
        if kind == "TLS":
            assert not strangers.is_admitted_by_tls(address)
        else:
            assert kind == "gate" or f"\n| {kind}" in open_rows, kinds
    return kinds


def train_among_strangers(job, kinds, secrets, finish, dp_degree=1):
    commands = [word for process in job.processes() for word in words_of(process)]
    with contextlib.ExitStack() as held:
        crowded = min(address for address, kind in kinds.items() if kind == "gate")
        for address in kinds:
            strangers.pester(address, held, 2 * gate.MAX_UNPROVED if address == crowded else 3)
        job.open_gate(GATE)
        finish()

    job.config.write_text(job.config.read_text().replace('"telltale"', '"paced_recipe"'))
    assert audit(job, dp_degree=dp_degree)[-1].keys() == {0, 1}
    assert not job.events("replica_failed") and not job.events("sync_retried")
    assert job.events("job_started")[0]["version"] == __version__
    warnings = "".join(event["detail"] for event in job.events("warning"))
    periods = (job.events()[-1]["time"] - job.events()[0]["time"]) / gate.REPORT_SECONDS
    for address in [address for address, kind in kinds.items() if kind == "gate"]:
        report = f"at {address} refused"
        assert 1 <= (warnings.count(report) or job.output.count(report)) <= 1 + periods  # Daemons only print.

    command(job, "report")
    files = [path for path in job.run_dir.rglob("*") if path.is_file()]
    assert {"events.jsonl", "report.html", "manifest.json"} <= {path.name for path in files}
    for secret in secrets:
        assert len(secret) == 64 and secret not in "".join([job.output, *commands])
        for path in files:
            if secret.encode() in path.read_bytes() or bytes.fromhex(secret) in path.read_bytes():
                assert path.name.startswith("secret") and path.stat().st_mode & 0o777 == 0o600, path


def words_of(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [*process.cmdline(), *process.environ().values()]
    return []


def test_a_local_job(new_job):
    job = start_telltale(new_job, monarch={"procs_per_host": 2}).start()
    kinds = check_sockets(job)
    assert list(kinds.values()).count("gate") == 9, "the roster, two relays, two stores, four state servers"
    train_among_strangers(job, kinds, [(job.folder / "told").read_text()], job.finish, dp_degree=2)


@pytest.mark.cold
def test_a_job_on_hosts(new_job, free_address, tmp_path):
    addresses = [free_address(), free_address()]
    job = start_telltale(new_job, monarch={"scheduler": "hosts", "hosts": {"addresses": addresses}})
    for address in addresses:
        job.spawn([*HOST, "--listen", address])
    job.start()
    kinds = check_sockets(job)

    monarchs = [address for address, kind in kinds.items() if kind == "TLS"]
    assert len(monarchs) >= 3, "two workers and the spawner"
    secret, job_id = secret_files.user_secret(), job.events("job_started")[0]["job"]
    for signer in ((secret, job_id), (secret, "another job"), (secret_files.new_secret(), job_id)):
        key = monarch_access.authority_key(*signer)
        certificates = monarch_access.write_certificates(tmp_path, key, net.LOOPBACK)
        for address in monarchs:
            assert strangers.is_admitted_by_tls(address, certificates) == (signer == (secret, job_id))

    def finish():
        assert job.process.wait() == 0, job.output

    train_among_strangers(job, kinds, [secret, (job.folder / "told").read_text()], finish)


def test_a_job_under_torchrun_and_a_copy_of_its_folder(new_job, tmp_path):
    job = new_job(**TABLES, monarch={"enable": False})
    _, url = start_lighthouse(job)
    assert str(secret_files.user_secret_path()) in job.output

    def start(slot, *flags, **variables):
        words = [*CLI, job.config, f"--fault_tolerance.replica_id={slot}", *flags]
        return job.spawn(words, TORCHFT_LIGHTHOUSE=url, **variables)

    replicas = [start(0), start(1)]
    kinds = check_sockets(job)
    assert list(kinds.values()).count("gate") == 5, "the roster, two beacons and two state servers"
    (secret_file,) = job.run_dir.glob("replicas/secret*")
    (secret,) = re.findall("[0-9a-f]{64}", secret_file.read_text())

    subprocess.run(["cp", "-a", job.run_dir, tmp_path / "copy"], check=True)
    assert start(1, f"--dump_folder={tmp_path / 'copy'}").wait() == 2
    assert "another dump_folder" in job.output
    shutil.rmtree(tmp_path / "copy")

    def finish():
        assert [replica.wait() for replica in replicas] == [0, 0], job.output

    train_among_strangers(job, kinds, [secret_files.user_secret(), secret], finish)
