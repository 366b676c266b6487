import tomllib
from pathlib import Path

import pytest

from torchtitan_monarch.adapters import versions
from torchtitan_monarch.errors import ConfigError

GOOD = {"torch": "2.13.0", "torchtitan": "0.3.0", "torchft": "0.2.0", "torchmonarch": "0.7.0"}


@pytest.mark.parametrize("version", ["2.11.0+rocm7.2", "2.16.0", "2.12.0a0+git1"])
def test_supported_versions_pass(version):
    assert versions.check((GOOD | {"torch": version}).__getitem__) is None


@pytest.mark.parametrize(
    ("name", "version"),
    [("torch", "2.9.1"), ("torchtitan", "0.2.2"), ("torchft", "1.2")],
)
def test_an_unsupported_version_is_named(name, version):
    with pytest.raises(ConfigError, match=f"^{name} {version} is not supported; run pip install '{name}>="):
        versions.check((GOOD | {name: version}).__getitem__)


@pytest.mark.parametrize("version", ["2.17.0.dev1+rocm10.0", "3.0.0"])
def test_a_newer_torch_gets_one_warning(version, caplog):
    for _ in range(2):
        versions.check((GOOD | {"torch": version}).__getitem__)
    assert caplog.text.count(f"torch {version} is newer than 2.16") == 1


def test_the_advice_never_replaces_a_rocm_torch():
    with pytest.raises(ConfigError, match="install a ROCm build from") as caught:
        versions.check((GOOD | {"torch": "2.9.1+rocm6.4"}).__getitem__)
    assert "pip install" not in str(caught.value)


def test_the_ranges_are_those_of_the_package():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for name, (oldest, newest) in versions.SUPPORTED.items():
        least = f"{name}>={oldest[0]}.{oldest[1]}"
        wanted = least if name == "torch" else f"{least}.0,<{newest[0]}.{newest[1] + 1}"
        assert wanted in project["dependencies"]
