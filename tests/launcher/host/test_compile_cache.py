"""The compile caches, which stay on each host and share a copy."""

import pytest
from lab_network import wait_until

from torchtitan_monarch.launcher.host import compile_cache
from torchtitan_monarch.launcher.host.compile_cache import CompileCache


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(compile_cache, "_SETTLE_SECONDS", 0.02)
    for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)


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
