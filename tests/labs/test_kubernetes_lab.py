"""The `kubernetes` scheduler: real training in real pods, submitted from outside the cluster."""

import contextlib
import signal
import subprocess

import psutil
import pytest
import spare_drills as drills
from audit import audit
from cluster_drills import assert_healed_each_time, causes, launch_kill_and_resume, reach_gate
from jobs import CLI
from kubernetes_cluster import Kubernetes, removing_new_cgroups
from lab_network import Network, wait_until
from operating import ENDLESS, command, scale_and_drain

pytestmark = [pytest.mark.lab, pytest.mark.timeout(1200)]

KINDS = "job,pod,configmap,rolebinding,role,serviceaccount,networkpolicy"
AWKWARD = "$(HOME) $$ 'a' \"b\"\nn: 1e3"


@pytest.fixture
def network(tmp_path):
    with removing_new_cgroups(), Network(tmp_path) as network:
        yield network


@pytest.fixture
def cluster(network):
    cluster = Kubernetes(network)
    wait_until(lambda: cluster.get("configmap"))
    before = names(cluster.get(KINDS))
    yield cluster
    assert names(cluster.get(KINDS)) == before, "something is left behind"


@pytest.fixture
def new_cluster_job(cluster, new_job, tmp_path):
    """Only the run folder is on a volume, so the TOML file has to travel with the Job."""

    def make(kubernetes=(), monarch=(), **tables):
        shared = tmp_path / "volume"
        shared.mkdir(exist_ok=True)
        settings = cluster.settings(shared) | dict(kubernetes)
        settings["environment"]["AWKWARD"] = AWKWARD
        monarch = {"scheduler": "kubernetes", "kubernetes": settings, **dict(monarch)}
        job = new_job(dump_folder=str(shared / "run"), monarch=monarch, **tables)
        job.run_dir = shared / "run"
        return job

    return make


@pytest.fixture
def submit(cluster, new_cluster_job):
    return lambda *arguments, **tables: start(cluster, new_cluster_job(*arguments, **tables))


def start(cluster, job):
    return job.start(command=[*cluster.on(job.folder), *CLI])


def names(objects):
    return {f"{item['kind'].lower()}/{item['metadata']['name']}" for item in objects}


def pods(cluster, component):
    found = cluster.get("pod", f"--selector=app.kubernetes.io/component={component}")
    return {pod["metadata"]["name"]: pod for pod in found}


def process_in(network, pod, word):
    """The pod's first process, as this machine sees it."""
    for process in network.processes():
        with contextlib.suppress(psutil.Error):
            if word in process.cmdline() and process.environ().get("HOSTNAME") == pod:
                return process
    raise LookupError(pod)


def test_training_survives_deleted_pods_and_a_container_that_restarts(network, cluster, submit):
    job = submit(gates=[20, 60, 100], training={"steps": 140})
    reach_gate(job, 20)
    first, second = sorted(pods(cluster, "host"))
    assert first.endswith("-0")
    assert process_in(network, first, "--listen").environ()["AWKWARD"] == AWKWARD

    cluster.kubectl("delete", "pod", first, "--wait=false")
    wait_until(lambda: "SIGTERM" in cluster.kubectl("logs", first))
    job.open_gate(20)
    reach_gate(job, 60)

    before = pods(cluster, "host")
    process_in(network, second, "--listen").kill()
    job.open_gate(60)
    reach_gate(job, 100)
    after = pods(cluster, "host")
    assert after.keys() == before.keys()
    assert after[second]["status"]["podIP"] == before[second]["status"]["podIP"]
    assert after[second]["status"]["containerStatuses"][0]["restartCount"] == 1

    cluster.kubectl("delete", "pod", second, "--grace-period=1")
    job.open_gate(100)
    job.finish()

    assert [cause for _, cause in causes(job)] == ["preempted", "host_lost", "host_lost"]
    assert_healed_each_time(job)
    assert "completed at step 140" in job.output


def test_a_lone_replica_takes_a_spare_pod_and_goes_on_from_memory(network, cluster, submit):
    cluster.set_gpus(3)
    job = drills.lone_job(submit)

    drills.lose_one(job, network, "A killed container", 0, drills.kill_host)
    drills.let_one_leave(
        job, network, 1, lambda host: cluster.kubectl("delete", "pod", host.name, "--wait=false")
    )
    drills.lose_both(job, network, lambda hosts: drills.kill_host(*hosts))
    drills.stop_and_audit(job, network)


def test_the_run_outlives_its_controller_and_its_terminal_and_stops_on_ctrl_c(network, cluster, submit):
    cluster.set_gpus(1)
    only_on_stop = {"enable": True, "interval": 1000}
    job = submit(gates=[60, 100, 140], training={"steps": 200}, checkpoint=only_on_stop)
    job.wait_for("commit", participants=[0])
    assert "amd.com/gpu" in job.wait_for("queued")["detail"]
    cluster.set_gpus(2)
    reach_gate(job, 60)

    (controller,) = pods(cluster, "controller")
    account = f"--as=system:serviceaccount:default:{cluster.get('job')[0]['metadata']['name']}"
    for forbidden in (["get", "secrets"], ["get", "nodes"], ["get", "pods", "--namespace=kube-system"]):
        with pytest.raises(RuntimeError, match="Forbidden"):
            cluster.kubectl(*forbidden, account)

    cluster.kubectl("delete", "pod", controller, "--wait=false")
    job.wait_for("stop_requested")
    job.open_gate(60)
    reach_gate(job, 100)

    (controller,) = pods(cluster, "controller")
    orphans = pods(cluster, "host").keys()
    process_in(network, controller, "train").kill()
    job.open_gate(100)
    reach_gate(job, 140)
    assert not orphans & pods(cluster, "host").keys()

    job.process.kill()
    job.close()
    start(cluster, job)
    wait_until(lambda: job.output.partition("following it")[2].count("replicas up"), 180)
    job.process.send_signal(signal.SIGINT)
    wait_until(lambda: len(job.events("stop_requested")) == 2)
    job.open_gate(140)
    job.finish(75)

    first_stop, orphaned, last_stop = (e["step"] for e in job.events("job_finished", status="stopped"))
    assert [event["step"] for event in job.events("job_started")] == [0, first_stop, orphaned]
    assert first_stop > 60 and orphaned >= 100 and job.events("checkpoint")[-1]["step"] == last_stop > 140
    assert audit(job)[-1].keys() == {0, 1}


def test_what_the_cluster_refuses_is_bad_input_and_a_job_is_operated(cluster, submit):
    job = submit({"tolerations": [{"operator": "Sometimes"}]}).finish(2)
    assert "Sometimes" in job.output
    job = submit({"resources": {"memory": "plenty"}}).finish(2)
    assert "Kubernetes refuses a replica's pod" in job.output

    cluster.set_gpus(3)
    job = submit(**ENDLESS)
    scale_and_drain(job, lambda: len(pods(cluster, "host")), by_host=False)

    command(job, "scale", 4)  # One pod finds no GPU, and must not stay pending once it is not wanted.
    wait_until(lambda: len(pods(cluster, "host")) == 4)
    command(job, "scale", 2)
    wait_until(lambda: len(pods(cluster, "host")) == 2, 180)
    command(job, "stop")
    job.finish(75)
    assert len(job.events("job_started")) == 1, "the Job started another controller"
    assert audit(job)[-1].keys() == {0, 1}


def test_the_api_server_accepts_what_a_dry_run_prints(cluster):
    config = "llama3_8b_mi355_kubernetes"
    printed = subprocess.run([*CLI, config, "--dry-run"], capture_output=True, text=True, check=True).stdout
    lines = [line[2:] for line in printed[printed.index("# ---") :].splitlines()]
    pod = [line[2:] for line in lines if line.startswith("# ")][1:]
    text = "\n".join([*lines, "---", *pod])
    made = cluster.kubectl("create", "--dry-run=server", "--output=name", "--filename=-", input=text)
    assert len(made.split()) == 7


def test_a_script_travels_with_the_job_heals_and_resumes(network, cluster, new_cluster_job):
    def kill_a_container():
        process_in(network, max(pods(cluster, "host")), "--listen").kill()

    job = new_cluster_job()
    launch_kill_and_resume(job, cluster.on(job.folder), kill_a_container)
