"""The `skypilot` scheduler. The real SkyPilot reads and plans the task, and the lab's hosts run it.

Nothing is provisioned. SkyPilot has a home of its own, usage reports off, and the lab as its only cloud.
"""

import json
import shlex
import sys

import psutil
import pytest
from cluster_drills import assert_healed_each_time, causes, copy_loop, kill_in_loop, reach_gate
from cluster_packages import IMAGE, skypilot_python
from jobs import CLI
from kubernetes_cluster import Kubernetes, removing_new_cgroups
from lab_network import HOSTS, Network, address
from lab_packages import install, run

pytestmark = [pytest.mark.lab, pytest.mark.timeout(1200)]

READ_TASK = """
import json, sys, sky
task = sky.Task.from_yaml(sys.argv[1])
task.validate()
print(json.dumps({"run": task.run, "setup": task.setup, "envs": task.envs, "num_nodes": task.num_nodes}))
"""


@pytest.fixture
def network(tmp_path):
    with removing_new_cgroups(), Network(tmp_path) as network:
        yield network


@pytest.fixture
def sky_environment(tmp_path):
    (tmp_path / "home/.sky").mkdir(parents=True)
    (tmp_path / "home/.sky/config.yaml").write_text("allowed_clouds: [kubernetes]\n")
    return [f"HOME={tmp_path}/home", "SKYPILOT_DISABLE_USAGE_COLLECTION=1", "AWS_EC2_METADATA_DISABLED=true"]


@pytest.fixture
def make_job(new_job, tmp_path):
    settings = {
        "python": sys.executable,
        # With no image named, SkyPilot would download its catalog of images.
        "resources": {"infra": "kubernetes", "cpus": 1, "memory": 2, "image_id": f"docker:{IMAGE}"},
        "setup": "touch set-up-on-$(hostname)",
        "environment": {"AWKWARD": "$(touch owned) 'n'", "ANSWER": "no"},
        "num_spare_nodes": 1,
    }
    run_dir = tmp_path / "a $(shared) 'volume'"
    monarch = {"scheduler": "skypilot", "skypilot": settings}

    def make(**tables):
        job = new_job(monarch=monarch, **tables)
        job.run_dir, job.flags = run_dir, ["--dump_folder", str(run_dir)]
        return job

    return make


@pytest.fixture
def job(make_job):
    return make_job(gates=[20, 60], training={"steps": 100})


def test_skypilot_plans_the_launch(network, sky_environment, job, tmp_path):
    install("socat", "netcat-openbsd", "rsync")
    sky = skypilot_python().with_name("sky")
    cluster = Kubernetes(network)
    cluster.kubectl("taint", "node", "ctl", "accelerator-")
    # The real command, turned into a dry run.
    (wrapper := tmp_path / "bin/sky").parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.quote(str(sky))} "$@" --dryrun --yes\n')
    wrapper.chmod(0o755)
    path = f"PATH={wrapper.parent}:{cluster.environment['PATH']}"

    job.start(*job.flags, command=[*cluster.on(job.folder), *sky_environment, path, *CLI])
    assert job.process.wait() == 0, job.output
    assert "Considered resources (4 nodes)" in job.output and "Dryrun finished" in job.output
    assert not cluster.get("pod")


def start_task(network, sky_environment, job, printed):
    """Runs the task that a dry run has printed, and returns each node's process."""
    lines = printed[printed.index("# ---") :].splitlines()
    (job.folder / "task.yaml").write_text("".join(f"{line[2:]}\n" for line in lines))
    read = [*network.on("ctl", job.folder), *sky_environment, skypilot_python(), "-c", READ_TASK, "task.yaml"]
    task = json.loads(run(*read).splitlines()[-1])
    assert task["num_nodes"] == len(HOSTS)
    assert task["envs"] == {"AWKWARD": "$(touch owned) 'n'", "ANSWER": "no"}

    variables = {**task["envs"], "SKYPILOT_NODE_IPS": "\n".join(map(address, HOSTS))}
    nodes = []
    for rank, host in enumerate(HOSTS):
        bash = [*network.on(host, job.folder), "bash", "-c"]
        run(*bash, task["setup"])
        nodes.append(job.spawn([*bash, task["run"]], **variables, SKYPILOT_NODE_RANK=str(rank)))
    return nodes


def test_the_tasks_own_commands_train_through_kills(network, sky_environment, job):
    printed = run(*CLI, job.config, *job.flags, "--dry-run", cwd=job.folder, env=job.environment)
    nodes = start_task(network, sky_environment, job, printed)

    reach_gate(job, 20)
    job.signal_replica(0)
    job.open_gate(20)
    _, second = reach_gate(job, 60)
    daemon = psutil.Process(second["pids"][0]).parents()[2]  # Above its keeper and the template.
    assert "--listen" in daemon.cmdline()
    daemon.kill()
    job.open_gate(60)

    assert [node.wait() for node in nodes] == [0] * len(HOSTS), job.output
    assert causes(job) == [(0, "signal"), (1, "host_lost")]
    assert_healed_each_time(job, *job.flags)
    assert not job.processes()
    assert len(list(job.folder.glob("set-up-on-*"))) == len(HOSTS)


def test_the_task_of_a_script_heals(network, sky_environment, make_job):
    job = make_job()
    job.launch(copy_loop(job), "--steps", 1_000_000, flags=[*job.flags, "--dry-run"]).finish()
    nodes = start_task(network, sky_environment, job, job.output)
    kill_in_loop(job, lambda: job.signal_replica(1))
    controller, *_ = [node.wait() for node in nodes]
    assert controller == 75, job.output
    assert not job.processes()
