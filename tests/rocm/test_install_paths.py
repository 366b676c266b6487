"""The real pip installs this package beside a ROCm torch. Every other package is an empty local wheel."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
BUILD_TOOLS = (
    "pip",
    "hatchling",
    "editables",
    "packaging",
    "pathspec",
    "pluggy",
    "tomlkit",
    "trove_classifiers",
)
CURRENT, TOO_NEW, TOO_OLD = "2.12.0+rocm7.2", "2.99.0.dev1+rocm10.0", "2.11.0a0+git1"


def write_wheel(folder, name, version, requires=(), files=()):
    stem = f"{re.sub('[-.]', '_', name)}-{version}"
    headers = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {line}" for line in requires)]
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(["Metadata-Version: 2.1", *headers, ""]))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
        for file, text in files:
            wheel.writestr(file, text)
    return path


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A repository of this package, an index in which torch is for CUDA, and the tools that build."""
    world = tmp_path_factory.mktemp("install")
    source, index, tools = world / "source", world / "index", world / "tools"
    for name in ("torchtitan_monarch/rocm", "train_configs", "tools"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in (
        "pyproject.toml",
        "README.md",
        "torchtitan_monarch/__init__.py",
        "torchtitan_monarch/version.py",
    ):
        shutil.copy(ROOT / name, source / name)
    for words in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm Source"):
        subprocess.run(["git", *words.split()], cwd=source, check=True)

    index.mkdir()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs_of_torch = [
        line
        for name in ("torch_checkpointing", "torchft")
        for line in metadata.requires(name)
        if Requirement(line).name == "torch"
    ]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    for wanted in map(Requirement, [*project["dependencies"], *extras]):
        if wanted.name == project["name"]:
            continue
        least = next((each.version for each in wanted.specifier if each.operator in (">=", "==")), "0.1")
        write_wheel(index, wanted.name, least, needs_of_torch if wanted.name == "torchtitan" else ())
    write_wheel(index, "triton", "3.0")

    tools.mkdir()
    for name in BUILD_TOOLS:
        (tools / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    return world


class Host:
    def __init__(self, world, folder, torch_version):
        self.world, self.folder = world, folder
        self.python = self.new_python("python")
        files = [("torch/__init__.py", ""), ("torch/version.py", "hip = '7.2'")]
        (site,) = folder.glob("python/lib/python*/site-packages")
        with zipfile.ZipFile(write_wheel(folder, "torch", torch_version, files=files)) as wheel:
            wheel.extractall(site)

    def new_python(self, name):
        venv.create(self.folder / name, symlinks=True)
        return self.folder / name / "bin" / "python"

    def run(self, *command):
        environment = {
            "PATH": f"{self.python.parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(self.world / "tools"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(self.world / "index"),
            "PIP_CACHE_DIR": str(self.folder / "cache"),
            "PIP_NO_BUILD_ISOLATION": "0",  # As pip spells "no isolation", which would need an index.
        }
        result = subprocess.run(
            command, env=environment, cwd=self.world / "source", capture_output=True, text=True
        )
        return result.stdout + result.stderr

    def installed(self):
        paths = self.folder.glob("*/lib/python*/site-packages/torch*.dist-info")
        return sorted(path.stem for path in paths if path.stem.startswith(("torch-", "torchtitan_monarch-")))


def from_git(host):
    return host.run(host.python, "-m", "pip", "install", f"git+file://{host.world}/source")


def from_wheel(host):
    host.run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", host.folder)
    (wheel,) = host.folder.glob("torchtitan_monarch-*.whl")
    return host.run(host.python, "-m", "pip", "install", wheel)


def by_make(host):
    host.new_python("venv")
    return host.run(host.python, "tools/make_venv.py", host.folder / "venv", "torch==2.11")


def by_dockerfile(host):
    steps = (ROOT / "deploy" / "Dockerfile.rocm").read_text().replace("\\\n", "").splitlines()
    (step,) = [step for step in steps if step.startswith("RUN ") and "pip install" in step]
    return host.run("sh", "-c", step.removeprefix("RUN ").replace("/tmp/", f"{host.folder}/"))


@pytest.mark.parametrize(
    ("install", "version"),
    [(from_git, TOO_NEW), (from_wheel, TOO_NEW), (by_make, CURRENT), (by_dockerfile, CURRENT)],
)
def test_a_rocm_torch_is_kept(world, tmp_path, install, version):
    host = Host(world, tmp_path, version)
    output = install(host)
    torch, *others = host.installed()
    assert torch == f"torch-{version}", output
    assert [name.partition("-")[0] for name in others] == ["torchtitan_monarch"], output


@pytest.mark.parametrize("install", [from_git, by_make, by_dockerfile])
def test_one_that_is_too_old_stops_the_install(world, tmp_path, install):
    host = Host(world, tmp_path, TOO_OLD)
    output = install(host)
    assert host.installed() == [f"torch-{TOO_OLD}"], output
    assert "Install a newer ROCm build" in output
