"""The run's lock, on the storage that clusters have."""

import errno
import threading

import pytest
from lab_network import wait_until

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.controller import run_lock
from torchtitan_monarch.launcher.controller.run_lock import RunLock


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(run_lock, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(run_lock, "_BEAT_SECONDS", 0.02)


def test_only_a_lock_from_another_host_is_waited_for(tmp_path, monkeypatch, capsys):
    first = RunLock(tmp_path, "first")
    with pytest.raises(ConfigError, match="already running"):
        RunLock(tmp_path, "second", 3600)
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    with pytest.raises(ConfigError, match="already running"):
        RunLock(tmp_path, "second", 0.05)
    assert "in case it has died" in capsys.readouterr().err
    threading.Timer(0.1, first.release).start()
    RunLock(tmp_path, "second", 3600).release()
    assert (tmp_path / "controller.lock").read_text().endswith("on elsewhere\n")


def test_storage_with_no_locks_still_admits_one_controller(tmp_path, monkeypatch, capsys):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", no_locks)
    (tmp_path / "controller.lock").write_text("killed pid 1 on elsewhere\n1.0\n")
    first = RunLock(tmp_path, "first")
    assert "on elsewhere" in capsys.readouterr().err
    monkeypatch.setattr(run_lock, "_SILENT_BEATS", 10_000)
    with pytest.raises(ConfigError, match="already running"):
        RunLock(tmp_path, "second")
    first.release()
    wait_until(lambda: not (tmp_path / "controller.lock").read_text())
    RunLock(tmp_path, "third").release()
