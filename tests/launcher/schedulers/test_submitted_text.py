"""What is submitted to each cluster, and that users' values stay text in it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from torchtitan_monarch import rocm
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.schedulers import (
    kubernetes_manifests,
    open_scheduler,
    skypilot,
    slurm_commands,
    submit_if_outside,
)
from torchtitan_monarch.launcher.schedulers.submission import own_command, to_yaml

AWKWARD = "a b'\"$(touch owned)`touch owned`;%j\\\n#SBATCH --nodes=9"
ON_KUBERNETES = {"image": "i", "volumes": [{"mount_path": "/shared", "source": {"nfs": {}}}]}


@pytest.fixture(autouse=True)
def command_line(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    Path("job.toml").write_text("# é\n")
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    words = ["/bin/torchtitan-monarch", "train", "job.toml", "--dry-run", "--dump_folder", AWKWARD]
    monkeypatch.setattr(sys, "argv", words)


@pytest.fixture
def fake_program(tmp_path, monkeypatch):
    """Puts on PATH a fake that prints its arguments as JSON, and then runs `ending`."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")

    def make(name, ending=""):
        path = tmp_path / "bin" / name
        head = f"#!{sys.executable}\nimport json, os, sys, time\n"
        path.write_text(f"{head}print(json.dumps(sys.argv[1:]), flush=True)\n{ending}\n")
        path.chmod(0o755)

    return make


def bash(script, **variables):
    environment = {**os.environ, **variables}
    output = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, check=True).stdout
    assert not Path("owned").exists()
    return output


def test_sbatch_gets_each_setting_as_one_word(cluster_job, fake_program):
    fake_program("sbatch")
    settings = {"partition": AWKWARD, "account": "x", "qos": "y", "time_limit": "2-00", "gpu_type": "mi300x"}
    settings["extra_args"] = [f"--comment={AWKWARD}", "--mem=1T"]
    job = cluster_job(scheduler="slurm", slurm=settings, procs_per_host=8, hosts_per_replica=2)
    words = json.loads(bash(open_scheduler(job).describe().partition("\n")[2]))
    assert {
        *(f"--partition={AWKWARD}", "--account=x", "--qos=y", "--time=2-00", "--gres=gpu:mi300x:8"),
        *(f"--comment={AWKWARD}", "--nodes=2", "--no-requeue", "--no-kill", "--signal=TERM@300"),
        "--exclusive",
    } <= set(words)
    assert [word for word in words if word.startswith("--mem")] == ["--mem=1T"]


def test_retired_nodes_are_excluded_along_with_the_users_own(cluster_job):
    job = cluster_job(slurm={"extra_args": ["--exclude=a[1-2]"], "gpus_per_node": 0})
    words = slurm_commands.sbatch_words(job, 1, {"c", "b"})
    assert [word for word in words if word.startswith(("--exclude", "--gres"))] == ["--exclude=a[1-2],b,c"]


def test_the_batch_script_logs_to_any_folder_and_restarts_only_a_daemon_that_may_be_wanted(
    cluster_job, fake_program, tmp_path
):
    fake_program("scontrol")
    (tmp_path / "bin/scontrol").write_text("#!/bin/sh\necho killed broken\n")
    is_first_try = "'--nodelist=killed' in sys.argv and not os.path.exists('ran')"
    fake_program("srun", f"sys.exit(open('ran', 'w') and 137 if {is_first_try} else 2)")
    log = tmp_path / AWKWARD
    bash(slurm_commands.batch_script(cluster_job(), "10.0.0.1:5", "ticket", log))
    text = log.read_text()
    assert (text.count("--nodelist=killed"), text.count("--nodelist=broken")) == (2, 1)
    assert text.count('"--call", "10.0.0.1:5", "--ticket", "ticket"]') == 3
    assert text.count(slurm_commands.NODE_ENDED) == 2


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({}, "/3: the CPU, a spare host"),
        ({"scheduler": "hosts", "hosts": {"addresses": list("abcde")}}, "2 spare host(s) and 1 in reserve"),
        ({"scheduler": "slurm"}, "2 more with --nodes=1"),
        ({"scheduler": "skypilot"}, "num_nodes: 5"),
        ({"scheduler": "skypilot", "skypilot": {"num_spare_nodes": 2}}, "num_nodes: 5"),
        ({"scheduler": "kubernetes", "kubernetes": ON_KUBERNETES}, "4 pod(s) like this, 2 of them spare"),
    ],
)
def test_a_dry_run_counts_the_spare_hosts(cluster_job, monkeypatch, table, said):
    monkeypatch.setattr(rocm, "count_devices", lambda: 0)
    assert said in open_scheduler(cluster_job(Path("/shared/run"), num_spare_hosts=2, **table)).describe()


def test_a_replicas_job_inherits_nothing_of_the_controllers_own(monkeypatch):
    for name in ("SLURM_CONF", "SLURM_MEM_PER_CPU", "SQUEUE_STATES", "ROCR_VISIBLE_DEVICES", "NCCL_DEBUG"):
        monkeypatch.setenv(name, "marked")
    kept = {line for line in slurm_commands.run_command("env").splitlines() if line.endswith("=marked")}
    assert kept == {"SLURM_CONF=marked", "NCCL_DEBUG=marked"}


def test_yaml_quotes_whatever_a_reader_could_take_for_something_else():
    words = ["n", "Y", "on", "null", "1e3", "0o7", "1:30", "~", "", "a: b", "- a", "é"]
    assert all(line.startswith('- "') for line in to_yaml({"words": words}).splitlines()[2:])
    document = {"words": [*words, AWKWARD, " a\n b \n\n"]}
    assert yaml.safe_load(to_yaml(document)) == document


def test_the_command_is_the_same_through_torchtitans_entry_point(cluster_job, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", type("Spec", (), {"name": "torchtitan.train"}))
    monkeypatch.setattr(sys, "argv", ["train.py", "--module", "m", "--config=job.toml", "--a", "job.toml"])
    assert own_command(cluster_job(), "py", lambda path: f"/there/{path}") == [
        *("py", "-m", "torchtitan.train", "--module", "m", "--config=/there/job.toml", "--a", "job.toml")
    ]


def test_a_command_that_cannot_be_run_again_is_refused(cluster_job, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["-c"])
    with pytest.raises(ConfigError, match="Start the job from a script"):
        own_command(cluster_job(), "py", str)


@pytest.fixture
def kubernetes_job(cluster_job):
    settings = {
        "image": "image",
        "gpu_resource": "nvidia.com/gpu",
        "resources": {"rdma/hca": 1},
        "capabilities": ["IPC_LOCK"],
        "environment": {"A": "$(B)"},
        "volumes": [{"mount_path": "/shared", "source": {"persistentVolumeClaim": {"claimName": "c"}}}],
    }
    return cluster_job(Path("/shared/My Run"), scheduler="kubernetes", kubernetes=settings, procs_per_host=8)


def test_the_controllers_objects_carry_the_command_and_grant_only_pods(kubernetes_job):
    objects = {item["kind"]: item for item in yaml.safe_load_all(open_scheduler(kubernetes_job).describe())}
    pod = objects["Job"]["spec"]["template"]
    assert pod["spec"]["containers"][0]["command"] == [
        *("python3", "-m", "torchtitan_monarch", "train", "/etc/torchtitan-monarch/job.toml"),
        *("--dump_folder", AWKWARD.replace("$", "$$")),
    ]
    assert objects["ConfigMap"]["binaryData"] == {"job.toml": "IyDDqQo="}
    (rule,) = objects["Role"]["rules"]
    assert (rule["resources"], rule["verbs"]) == (["pods"], ["create", "list", "delete"])

    policy = objects["NetworkPolicy"]["spec"]
    assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}]}]
    for member in (pod, kubernetes_manifests.host_pod(kubernetes_job, "p", ("c", "uid"))):
        assert policy["podSelector"]["matchLabels"].items() <= member["metadata"]["labels"].items()


def test_a_replicas_pod_has_its_devices_and_no_credentials(kubernetes_job):
    spec = kubernetes_manifests.host_pod(kubernetes_job, "p", ("c", "uid"), barred=["bad"])["spec"]
    (container,) = spec["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 8, "rdma/hca": 1}
    assert container["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    assert {"name": "A", "value": "$$(B)"} in container["env"]
    assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/dev/shm", "/shared"]
    assert spec["automountServiceAccountToken"] is False
    rule = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert rule["nodeSelectorTerms"][0]["matchFields"][0]["values"] == ["bad"]


def test_skypilots_first_node_runs_the_command_and_the_others_listen(cluster_job, fake_program):
    fake_program("python3")
    task = yaml.safe_load(open_scheduler(cluster_job(scheduler="skypilot", num_standbys=1)).describe())
    assert task["num_nodes"] == 4
    first, _, third = (
        json.loads(bash(task["run"], SKYPILOT_NODE_IPS="a\nb\nc\nd", SKYPILOT_NODE_RANK=rank))
        for rank in "012"
    )
    assert first == ["-m", "torchtitan_monarch", "train", "./job.toml", "--dump_folder", AWKWARD]
    assert third[-2:] == ["--listen", "c"]


def test_a_skypilot_node_restarts_a_killed_daemon_but_not_one_that_cannot_listen(cluster_job, fake_program):
    fake_program(
        "python3", "sys.exit(2) if os.path.exists('ran') else (open('ran', 'w'), os.kill(os.getpid(), 9))"
    )
    script = skypilot.task(cluster_job(scheduler="skypilot"))["run"]
    with pytest.raises(subprocess.CalledProcessError) as failure:
        bash(script, SKYPILOT_NODE_IPS="a\nb\nc", SKYPILOT_NODE_RANK="1")
    assert (failure.value.returncode, len(failure.value.stdout.splitlines())) == (2, 2)


def test_a_failed_skypilot_launch_says_how_to_end_its_cluster(cluster_job, fake_program, capfd):
    fake_program("sky", "sys.exit(1)")
    assert submit_if_outside(cluster_job(scheduler="skypilot", skypilot={"name": "mine"})) == 1
    assert "sky down mine" in capfd.readouterr().err


def test_skypilot_refuses_what_the_nodes_would_not_have(cluster_job, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="each node has its own copy"):
        skypilot.task(cluster_job(Path.cwd() / "outputs"))
    (tmp_path / "elsewhere.toml").touch()
    monkeypatch.setattr(sys, "argv", ["torchtitan-monarch", "train", "../elsewhere.toml"])
    with pytest.raises(ConfigError, match="copies only the working folder"):
        skypilot.task(cluster_job())


def test_ctrl_c_takes_the_skypilot_cluster_down(cluster_job, fake_program, capfd):
    fake_program("sky", "if sys.argv[1] == 'launch': time.sleep(0.2); os.kill(os.getppid(), 2)")
    assert submit_if_outside(cluster_job(scheduler="skypilot", skypilot={"name": "mine"})) == 1
    launch, down = map(json.loads, capfd.readouterr().out.splitlines())
    assert (launch[:4], down) == (["launch", "--down", "--cluster", "mine"], ["down", "--yes", "mine"])
