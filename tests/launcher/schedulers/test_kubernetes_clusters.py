"""What real clusters ask of the pods and of the API's client. The server and kubectl are fakes here."""

import http.client
import http.server
import json
import threading
import time
from pathlib import Path

import pytest

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.schedulers import (
    kubernetes,
    kubernetes_submit,
    open_scheduler,
)
from torchtitan_monarch.launcher.schedulers import kubernetes_manifests as manifests
from torchtitan_monarch.launcher.schedulers.lease import UnfitHostError

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


@pytest.fixture
def job_with(cluster_job, monkeypatch):
    monkeypatch.setattr(manifests, "own_command", lambda job, python, carry: [python])
    usual = {"image": "i", "volumes": [{"mount_path": "/shared", "source": {"nfs": {}}}]}
    return lambda **table: cluster_job(Path("/shared/run"), scheduler="kubernetes", kubernetes=usual | table)


def both_pods(job, **nodes):
    controller = manifests.controller_objects(job)[-1]["spec"]["template"]
    return manifests.host_pod(job, "p", ("c", "uid"), **nodes), controller


def test_any_part_of_a_pod_can_be_set_without_losing_the_rest(job_with):
    zones = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]} for zone in "ab"]
    container = {"name": "main", "env": [{"name": "A", "value": "2"}], "securityContext": {"runAsUser": 7}}
    spec = {
        "containers": [container, {"name": "sidecar"}],
        "affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": zones}}},
    }
    job = job_with(
        pod={"metadata": {"name": "x", "labels": {"app.kubernetes.io/component": "x"}}, "spec": spec},
        controller_pod={"spec": {"priorityClassName": "high"}},
        environment={"A": "1"},
        capabilities=["IPC_LOCK"],
        requests={"cpu": 64},
        secrets=["tokens"],
        labels={"team": "t"},
    )
    both_pods(job, barred=["earlier"])
    host, controller = both_pods(job, barred=["bad"])
    main, sidecar = host["spec"]["containers"]
    assert main["securityContext"] == {"runAsUser": 7, "capabilities": {"add": ["IPC_LOCK"]}}
    assert manifests.user_of(host) == 7 and manifests.user_of(controller) is None
    assert [variable.get("value") for variable in main["env"]] == [None, "2"] and sidecar == {
        "name": "sidecar"
    }
    assert main["resources"] == {"limits": {"amd.com/gpu": 1}, "requests": {"cpu": 64}}
    terms = host["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
    barred = [{"key": "metadata.name", "operator": "NotIn", "values": ["bad"]}]
    assert terms == [{**zone, "matchFields": barred} for zone in zones]
    assert (host["metadata"]["name"], host["metadata"]["labels"]["app.kubernetes.io/component"]) == (
        "p",
        "host",
    )
    assert controller["spec"]["priorityClassName"] == "high" and "priorityClassName" not in host["spec"]
    for pod in (host, controller):
        assert pod["spec"]["containers"][0]["envFrom"] == [{"secretRef": {"name": "tokens"}}]
        assert pod["metadata"]["labels"]["team"] == "t"
    with pytest.raises(ConfigError, match="takes the tables metadata and spec"):
        job_with(pod={"priorityClassName": "high"})


def test_on_the_hosts_network_a_node_holds_one_replica_pod(job_with):
    host, controller = both_pods(job_with(host_network=True))
    assert host["spec"]["hostNetwork"] and controller["spec"]["hostNetwork"]
    assert host["spec"]["containers"][0]["ports"] == [{"containerPort": 26700, "hostPort": 26700}]


@pytest.mark.parametrize("queue", [None, "gpus"])
def test_a_pod_has_a_controller_for_drains_unless_kueue_is_to_queue_it(job_with, queue):
    job = job_with(**({"queue": queue} if queue else {}))
    host, _ = both_pods(job)
    for queued in (host, manifests.controller_objects(job)[-1]):
        assert queued["metadata"]["labels"].get(manifests.QUEUE_LABEL) == queue
    assert host["metadata"]["ownerReferences"][0]["controller"] is (queue is None)


def test_a_node_that_failed_its_checks_gets_no_pod(job_with):
    scheduler = open_scheduler(job_with())
    scheduler._set_aside(UnfitHostError("node", "no GPU"))
    assert "'node'" in str(scheduler._manifest("p")["spec"]["affinity"]["nodeAffinity"][REQUIRED])


@pytest.fixture
def api(monkeypatch, tmp_path):
    """Gives each of its `answers` once, and then an empty list. A status of 0 drops the connection."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, text = server.answers.pop(0) if server.answers else (200, {}, '{"items": []}')
            if status:
                self.send_response_only(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(text.encode())

        do_POST = do_GET

    (tmp_path / "token").write_text("token")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers, server.waits = [], []
        clock = type("Clock", (), {"sleep": server.waits.append, "monotonic": time.monotonic})
        monkeypatch.setattr(kubernetes, "time", clock)
        monkeypatch.setattr(kubernetes, "_ACCOUNT", tmp_path)
        monkeypatch.setattr(
            kubernetes, "_connect", lambda: http.client.HTTPConnection(*server.server_address)
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_busy_server_is_asked_again_when_it_says_and_a_refusal_is_not(api):
    busy = (429, {"Retry-After": "7"}, "Too many requests, please try again later.\n")
    api.answers += [busy, (503, {}, "<html>"), (0, {}, "")]
    assert kubernetes.PodApi("n").list("a=b") == {}
    assert api.waits[0] == 7 and 1 <= api.waits[1] < api.waits[2]
    api.answers += [(403, {}, '{"message": "forbidden"}'), *[busy] * 5]
    for message in ("^forbidden$", "^Too many requests"):
        with pytest.raises(kubernetes.KubernetesApiError, match=message):
            kubernetes.PodApi("n").list("a=b")
    assert not api.answers


def test_a_controller_outlasts_an_outage_of_the_server_at_its_start(api, job_with, monkeypatch):
    monkeypatch.setenv(manifests.POD_IP, "10.0.0.1")
    monkeypatch.setattr(kubernetes, "_RECREATE_SECONDS", 0)
    api.answers += [(0, {}, "")] * 12
    assert open_scheduler(job_with())._prepare() == "10.0.0.1" and not api.answers
    api.answers += [(200, {}, '{"items": []}'), (422, {}, '{"message": "unknown field"}')]
    with pytest.raises(ConfigError, match="refuses a replica's pod: unknown field"):
        open_scheduler(job_with())._prepare()


@pytest.fixture
def submission(job_with, monkeypatch):
    """Its kubectl gets `job` and `pods`, and records the `changes`. Deleting a pod completes the Job."""

    def kubectl(verb, kind="", *words, text=""):
        if verb == "get":
            return json.dumps(made.job if kind == "job" else {"items": made.pods})
        made.changes.append(f"{verb} {kind}")
        if (verb, kind) == ("delete", "pod"):
            made.pods, made.job["status"] = [], {"conditions": [{"type": "Complete", "status": "True"}]}
        return ""

    made = kubernetes_submit.KubernetesSubmission(job_with())
    made.job, made.pods, made.changes = {"metadata": {"labels": {}}, "spec": {}, "status": {}}, [], []
    monkeypatch.setattr(made, "_run", kubectl)
    monkeypatch.setattr(kubernetes_submit, "_POLL_SECONDS", 0.01)
    return made


def test_a_job_that_kueue_has_suspended_keeps_its_place(submission):
    submission.job["spec"]["suspend"] = True
    submission._create()
    assert submission.changes[-1].startswith("create")
    submission.changes.clear()
    submission.job["metadata"]["labels"][manifests.QUEUE_LABEL] = "gpus"
    submission._create()
    assert not submission.changes and "queue gpus" in submission._why_no_pod(submission.job)
    submission._interrupt()
    assert submission.changes == ["delete job"]


def test_a_controller_on_a_dead_node_is_removed_only_after_its_grace(submission, monkeypatch):
    metadata = {
        "name": "c",
        "creationTimestamp": "",
        "deletionTimestamp": "",
        "deletionGracePeriodSeconds": 300,
    }
    submission.pods = [{"metadata": metadata, "status": {"phase": "Running"}}]
    monkeypatch.setattr(kubernetes_submit, "_STRANDED_SECONDS", 0.05)
    monkeypatch.setattr(kubernetes_submit, "_WATCH_SECONDS", 0.01)
    assert not submission._is_stranded(submission.pods[0])
    metadata["deletionGracePeriodSeconds"] = 0
    submission._kubectl = ["sh", "-c", "exec sleep 600"]  # Its log never ends.
    assert submission._follow() == 0 and submission.changes == ["patch pod", "delete pod"]
