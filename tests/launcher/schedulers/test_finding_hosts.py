"""How the schedulers get and keep hosts. Kubernetes' API is a fake here, and real in the lab."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from lab_network import wait_until

from torchtitan_monarch import net, rocm
from torchtitan_monarch.launcher.schedulers import cluster, kubernetes, open_scheduler, skypilot
from torchtitan_monarch.launcher.schedulers.base import Allocation
from torchtitan_monarch.launcher.schedulers.kubernetes import KubernetesApiError


class FakePods:
    def __init__(self):
        self.made, self.quota, self.loses_answer = {}, 100, False
        self.graces = []

    def create(self, pod):
        time.sleep(0.01)
        if (name := pod["metadata"]["name"]) in self.made:
            raise KubernetesApiError(409, "already exists")
        if len(self.made) >= self.quota:
            raise KubernetesApiError(403, "exceeded quota")
        self.made[name] = pod
        if self.loses_answer:
            raise TimeoutError

    def delete(self, name, grace_seconds=None):
        self.graces.append(grace_seconds)
        del self.made[name]


@pytest.fixture
def api(monkeypatch):
    api = FakePods()
    monkeypatch.setattr(kubernetes, "PodApi", lambda namespace: api)
    monkeypatch.setattr(kubernetes, "_RECREATE_SECONDS", 0.01)
    monkeypatch.setattr(
        kubernetes.KubernetesScheduler,
        "_await_lease",
        lambda _, pod: SimpleNamespace(pod=pod, host=f"node-of-{pod}", has_notice=False),
    )
    return api


@pytest.fixture
def on_kubernetes(cluster_job, api):
    settings = {"image": "i", "volumes": [{"mount_path": "/shared", "source": {"nfs": {}}}]}
    job = cluster_job(Path("/shared/run"), scheduler="kubernetes", kubernetes=settings, hosts_per_replica=2)
    news = []
    scheduler = open_scheduler(job, lambda event: news.append(event.detail))
    scheduler.news = news
    with ThreadPoolExecutor(3) as scheduler.pool:
        yield scheduler
        scheduler._closed.set()


def find(scheduler, name):
    leases = []
    return scheduler.pool.submit(lambda: scheduler._find_hosts(name, leases) or leases)


def pods_of(found):
    return [lease.pod for lease in found.result(10)]


def test_the_pods_of_one_replica_are_made_one_after_another(on_kubernetes, api):
    replicas = [pods_of(found) for found in [find(on_kubernetes, name) for name in "abc"]]
    order = list(api.made)
    assert sorted(replicas) == [order[:2], order[2:4], order[4:]]


def test_a_replica_that_waits_for_quota_takes_over_sound_pods(on_kubernetes, api):
    api.quota = 2
    first = find(on_kubernetes, "a").result(10)
    second = find(on_kubernetes, "b")
    assert "exceeded quota" in wait_until(lambda: on_kubernetes.news)[0]
    on_kubernetes._give_back("a", first, [])
    assert set(pods_of(second)) == api.made.keys() == {lease.pod for lease in first}


def test_pods_that_the_job_has_shrunk_away_are_deleted_whether_held_or_awaited(
    on_kubernetes, api, monkeypatch
):
    api.quota = 3
    monkeypatch.setattr(cluster, "end_leases", lambda leases: [])
    on_kubernetes._leases["a"] = find(on_kubernetes, "a").result(10)
    awaited = on_kubernetes.pool.submit(on_kubernetes.acquire, "b")
    wait_until(lambda: on_kubernetes.news)
    on_kubernetes.cancel("b")
    assert "no longer wants" in str(awaited.exception(10))
    on_kubernetes.release(Allocation("a", [], [], is_surplus=True))
    assert not api.made
    assert api.graces == [1, None, None], "only a pod that was leased can have anything to save"


def test_a_fixed_pool_knows_what_it_can_spare(cluster_job):
    pool = open_scheduler(cluster_job(scheduler="hosts", hosts={"addresses": ["n1", "n2", "n3"]}))
    assert pool.capacity() == 3 and not pool.retire("n1", 3)
    assert pool.retire("n1", 2) and pool.capacity() == 2
    pool.reinstate("n1")
    assert pool.capacity() == 3


@pytest.mark.parametrize(("num_gpus", "has_limit"), [(4, True), (1, False), (0, False)])
def test_a_local_job_with_gpus_of_its_own_never_grows_to_share_them(
    cluster_job, monkeypatch, num_gpus, has_limit
):
    monkeypatch.setattr(rocm, "count_devices", lambda: num_gpus)
    capacity = open_scheduler(cluster_job()).capacity()
    assert capacity == 4 if has_limit else capacity > 4


def test_a_lost_answer_makes_no_second_pod(on_kubernetes, api):
    api.loses_answer = True
    assert pods_of(find(on_kubernetes, "a")) == list(api.made)


def test_a_silent_pod_is_deleted_and_its_node_avoided(on_kubernetes, api):
    silent, sound = leases = find(on_kubernetes, "a").result(10)
    on_kubernetes._give_back("a", leases, [silent])
    kept, new = pods_of(find(on_kubernetes, "b"))
    assert kept == sound.pod and silent.pod not in api.made
    assert silent.host in str(api.made[new]["spec"]["affinity"])


def test_skypilots_spare_nodes_are_kept_from_idling_out(cluster_job, monkeypatch):
    nodes = [net.listen(net.LOOPBACK) for _ in range(4)]
    monkeypatch.setenv(skypilot.NODE_IPS, "\n".join("{}:{}".format(*node.getsockname()) for node in nodes))
    monkeypatch.setattr(skypilot, "_VISIT_SECONDS", 0.05)
    scheduler = open_scheduler(cluster_job(scheduler="skypilot", skypilot={"num_spare_nodes": 1}))
    scheduler._take(), scheduler._take()
    scheduler._prepare()
    try:
        nodes[-1].settimeout(10)
        for _ in range(2):
            nodes[-1].accept()[0].close()
    finally:
        scheduler._closed.set()
        for node in nodes:
            node.close()
