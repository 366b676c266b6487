"""The run's lock and the compile caches, on the storage that clusters have."""

import errno
import threading

import pytest
from lab_network import wait_until

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.controller import run_lock
from torchtitan_monarch.launcher.controller.run_lock import RunLock
from torchtitan_monarch.launcher.host import compile_cache
from torchtitan_monarch.launcher.host.compile_cache import CompileCache


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(run_lock, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(run_lock, "_BEAT_SECONDS", 0.02)
    monkeypatch.setattr(compile_cache, "_SETTLE_SECONDS", 0.02)
    for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)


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


@pytest.fixture
def open_cache(tmp_path, monkeypatch):
    """Each host has a folder in place of its /tmp."""
    caches = []

    def open_on(host):
        (tmp_path / host).mkdir(exist_ok=True)
        monkeypatch.setattr(compile_cache, "_ROOT", tmp_path / host)
        caches.append(CompileCache("run", tmp_path / "shared.zip"))
        return {name: tmp_path / path for name, path in caches[-1].open().items()}

    yield open_on
    for cache in caches:
        cache.close()


def test_a_new_host_starts_from_the_cache_that_another_has_filled(open_cache, tmp_path):
    kernel = open_cache("first")["TRITON_CACHE_DIR"] / "key/kernel.hsaco"
    kernel.parent.mkdir(parents=True)
    kernel.with_name("temporary").write_bytes(b"code")
    kernel.with_name("temporary").rename(kernel)
    wait_until((tmp_path / "shared.zip").exists)
    folder = open_cache("second")["TRITON_CACHE_DIR"]
    assert (
        folder.is_relative_to(tmp_path / "second") and (folder / "key/kernel.hsaco").read_bytes() == b"code"
    )


def test_a_damaged_copy_or_a_folder_that_others_can_write_is_not_used(open_cache, tmp_path, monkeypatch):
    (tmp_path / "shared.zip").write_bytes(b"PK half of it")
    monkeypatch.setenv("TRITON_CACHE_DIR", "the user's own")
    (folder,) = open_cache("host").values()
    assert not any(folder.parents[1].iterdir())
    folder.parents[1].chmod(0o777)
    assert open_cache("host") == {}
