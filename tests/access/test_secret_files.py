"""The user's secret, as it is made and copied, and a job's in its run folder."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster_drills import HOST

from torchtitan_monarch import net
from torchtitan_monarch.access import secret_files
from torchtitan_monarch.access.secret_files import user_secret
from torchtitan_monarch.errors import ConfigError


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.delenv(secret_files.VARIABLE)
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".config/torchtitan-monarch/secret"


def test_all_who_make_it_at_once_get_the_same_and_nobody_else_can_read_it(path):
    together = threading.Barrier(16)

    def first_use(_):
        together.wait()
        return user_secret()

    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(first_use, range(16))) == {path.read_text().strip()}
    assert list(path.parent.iterdir()) == [path]
    assert [each.stat().st_mode & 0o777 for each in (path.parent, path)] == [0o700, 0o600]


def test_it_follows_the_config_folder(path, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "elsewhere"))
    assert user_secret() in (tmp_path / "elsewhere/torchtitan-monarch/secret").read_text()
    assert not path.exists()


@pytest.mark.parametrize("form", ["{}", "{}\r\n", "\ufeff{}\r\n\r\n", " {} \n"])
def test_a_copy_is_the_same_secret_and_is_made_private(path, form):
    secret = user_secret()
    path.write_bytes(form.format(secret).encode())
    path.chmod(0o644)
    assert user_secret() == secret and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("contents", [b"", b"hunter2\n", ("a" * 64).encode("utf-16"), b"a" * 40 + b"\nb"])
def test_a_file_with_no_secret_is_named_and_left_alone(path, contents):
    user_secret()
    path.write_bytes(contents)
    with pytest.raises(ConfigError, match=f"{path} does not hold a secret.*copy the file again"):
        user_secret()
    assert path.read_bytes() == contents


def test_a_home_that_cannot_be_written_is_bad_input(path):
    path.parents[1].touch()
    with pytest.raises(ConfigError, match=f"set {secret_files.VARIABLE}"):
        user_secret()


def test_a_bare_worker_never_listens_on_plain_tcp():
    result = subprocess.run([*HOST, f"tcp://{net.LOOPBACK}:0"], capture_output=True, text=True)
    assert result.returncode == 2 and "--listen" in result.stderr
