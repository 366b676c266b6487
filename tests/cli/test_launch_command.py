"""The words of `launch`, and the scripts that it refuses."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tomli
import yaml

from torchtitan_monarch import cli
from torchtitan_monarch.adapters.pytorch.workload import read_script

AWKWARD = ["--dry-run", "--config", "job.toml", "-h", "", "007", "a b'\"$(touch owned);\n#é"]
LOOP = """
import torch
from torchtitan_monarch import loop
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
loader = torch.utils.data.DataLoader(torch.ones(8, 2), 2)
"""


@pytest.fixture
def launch(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    Path("my train.py").write_text("pass\n")
    Path("job.toml").write_text("[checkpoint]\ninterval = 7\nkeep_latest_k = 3\n")

    def launch(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["torchtitan-monarch", "launch", *words])
        assert cli.main() == status
        assert not Path("outputs").exists()
        return "".join(capsys.readouterr())

    return launch


def submitted(text):
    """What `--dry-run` prints after the script's command, without the marks of its comments."""
    lines = [line[2:] for line in text.splitlines() if line.startswith("#")]
    return list(yaml.safe_load_all("\n".join(lines[lines.index("---") :])))


def test_flags_win_over_the_file_and_end_at_the_script(launch):
    flags = ["--config=job.toml", "--checkpoint.interval", "9", "--dry-run", "--metrics.enable_tensorboard"]
    settings = tomli.loads(launch(*flags, "my train.py", "--checkpoint.interval", "11", *AWKWARD))
    assert (settings["checkpoint"]["interval"], settings["checkpoint"]["keep_latest_k"]) == (9, 3)
    assert settings["metrics"]["enable_tensorboard"] and settings["dump_folder"] == "outputs/my train"
    assert (settings["fault_tolerance"]["num_replicas"], settings["monarch"]["scheduler"]) == (2, "local")


def test_a_cluster_is_sent_the_script_and_its_arguments_as_they_are(launch):
    Path("job.toml").write_text(
        'dump_folder = "/shared/run"\n[monarch.kubernetes]\nimage = "image"\n'
        'volumes = [{mount_path = "/shared", source = {persistentVolumeClaim = {claimName = "c"}}}]\n'
    )
    words = ["--dry-run", "--config", "job.toml", "--monarch.scheduler"]
    objects = {
        each["kind"]: each for each in submitted(launch(*words, "kubernetes", "my train.py", *AWKWARD))
    }
    assert objects["ConfigMap"]["data"]["my_train.py"] == "pass\n"
    assert objects["Job"]["spec"]["template"]["spec"]["containers"][0]["command"][3:] == [
        *("launch", "--config", "/etc/torchtitan-monarch/job.toml", "--monarch.scheduler", "kubernetes"),
        *("/etc/torchtitan-monarch/my_train.py", *(word.replace("$", "$$") for word in AWKWARD)),
    ]

    (task,) = submitted(launch(*words, "skypilot", "my train.py", *AWKWARD))
    echo = f"python3() {{ {sys.executable} -Sc 'import json, sys; print(json.dumps(sys.argv))' \"$@\"; }}\n"
    output = subprocess.check_output(["bash", "-c", f"SKYPILOT_NODE_RANK=0\n{echo}{task['run']}"])
    assert json.loads(output)[-len(AWKWARD) - 1 :] == ["./my train.py", *AWKWARD]
    assert "sbatch" in launch(*words, "slurm", "my train.py")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "launch needs a script"),
        (["--checkpoint.enable"], "launch needs a script"),
        (["missing.py"], "missing.py cannot be read (No such file"),
        (["."], "is a folder"),
        (["job.toml"], "give it to `train`"),
        (["--checkpoint.intervall", "3", "my train.py"], "did you mean checkpoint.interval?"),
        (["--training.steps", "3", "my train.py"], "training is not a setting"),
        (["--fault_tolerance.num_replicas", "0", "my train.py"], "set it to 1 or more"),
        (["--monarch.no-enable", "my train.py"], "to train alone, use `python`"),
        (["--config", "missing.toml", "my train.py"], "missing.toml is not a file"),
        (["--checkpoint.load_step", "5", "my train.py"], "load_step"),
    ],
)
def test_bad_words_are_refused_before_anything_starts(launch, words, message):
    assert message in launch(*words, status=2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"x = 1\nfor batch in run\n", "line 2, is not valid Python"),
        ("x =\u00a01\n".encode(), "U+00A0"),
        ("x = 1\n".encode("utf-16"), "save it as UTF-8"),
        ("x = 'é'\n".encode("cp1252"), "utf-8"),
    ],
)
def test_a_script_that_python_could_not_read_is_refused(launch, data, message):
    Path("bad.py").write_bytes(data)
    assert message in launch("bad.py", status=2)


@pytest.mark.parametrize(
    "data", ["x = 'é'\r\n".encode("utf-8-sig"), "# coding: latin-1\nx = 'é'".encode("latin-1")]
)
def test_a_script_is_read_as_python_reads_it(tmp_path, data):
    (tmp_path / "a.py").write_bytes(data)
    exec(read_script(str(tmp_path / "a.py")), names := {})
    assert names["x"] == "é"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "import argparse\nargparse.ArgumentParser().parse_args()",
            'exited with status 2 after printing "a.py: error: unrecognized arguments: --n 007"',
        ),
        (LOOP + "while True: optimizer.step()", "has taken 20 optimizer steps by itself"),
        (
            LOOP + "run = loop.Run(model, optimizer, loader, steps=99)\nfor batch in run:\n"
            "    if run.backward(model(batch).mean()) and run.step == 9: break",
            "left its loop before training was complete",
        ),
    ],
    ids=["exits", "never calls it", "breaks"],
)
def test_a_script_that_does_not_keep_to_its_loop_ends_the_job(new_job, text, message):
    job = new_job(fault_tolerance={"num_replicas": 1})
    (job.folder / "a.py").write_text(text)
    job.launch("a.py", "--n", "007").finish(2)
    assert message in job.events("job_finished")[0]["detail"]
    assert len(job.events("replica_failed")) == 1


def test_replicas_that_begin_with_different_weights_are_told_so(new_job):
    job = new_job()
    (job.folder / "a.py").write_text(
        f"import torch; torch.seed(){LOOP}run = loop.Run(model, optimizer, loader, steps=99)\n"
        "for batch in run: run.backward(model(batch).mean())"
    )
    job.launch("a.py").finish(2)
    assert "began with different weights" in job.events("job_finished")[0]["detail"]
