"""How the schedulers get and keep hosts. Kubernetes' API is a fake here, and real in the lab."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from lab_network import wait_until

from torchtitan_monarch import net, rocm
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.schedulers import cluster, kubernetes, local, open_scheduler, skypilot
from torchtitan_monarch.launcher.schedulers.kubernetes import KubernetesApiError


class FakeLease:
    def __init__(self, host):
        self.host = self.worker = host
        self.rack, self.num_cores, self.has_notice, self.is_silent = None, 1, False, False


class FakePods:
    """Each pod has a node of its own name, unless `num_nodes` older pods have taken them all."""

    def __init__(self):
        self.made, self.quota, self.num_nodes, self.loses_answer = {}, 100, 100, False
        self.graces = []

    def list(self, selector):
        listing = {}
        for number, (name, pod) in enumerate([*self.made.items()]):
            listing[name] = pod | {"status": {"phase": "Pending", "reason": "Full", "message": "no GPU"}}
            if number < self.num_nodes:
                status = {"phase": "Running", "podIP": ""}
                listing[name] = pod | {"spec": pod["spec"] | {"nodeName": name}, "status": status}
        return listing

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
    monkeypatch.setattr(kubernetes, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(kubernetes.LeaseConnection, "dial", lambda address, secret: None)
    monkeypatch.setattr(kubernetes.KubernetesScheduler, "_lease", lambda _, connection, node: FakeLease(node))
    monkeypatch.setattr(cluster, "end_leases", lambda leases: [each for each in leases if each.is_silent])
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


def find(scheduler, name, count=2):
    return scheduler.pool.submit(scheduler.acquire, name, count)


def pods_of(found):
    return [each.host for each in found.result(10)]


def test_the_pods_of_one_replica_are_made_one_after_another(on_kubernetes, api):
    replicas = [pods_of(found) for found in [find(on_kubernetes, name) for name in "abc"]]
    order = list(api.made)
    assert sorted(replicas) == [order[:2], order[2:4], order[4:]]


def test_a_replica_that_waits_for_quota_takes_over_sound_pods(on_kubernetes, api):
    api.quota = 2
    first = find(on_kubernetes, "a").result(10)
    second = find(on_kubernetes, "b")
    assert "exceeded quota" in wait_until(lambda: on_kubernetes.news)[0]
    for host in first:
        on_kubernetes.release(host)
    assert set(pods_of(second)) == api.made.keys() == {each.host for each in first}


def test_a_replacement_that_finds_no_node_takes_the_pod_that_is_released_meanwhile(on_kubernetes, api):
    api.num_nodes = 2
    crashed, other = find(on_kubernetes, "a").result(10)
    replacement = find(on_kubernetes, "b", 1)
    assert "no GPU" in wait_until(lambda: on_kubernetes.news)[0]
    on_kubernetes.release(crashed)
    assert pods_of(replacement) == [crashed.host] and api.made.keys() == {crashed.host, other.host}


def test_pods_that_the_job_has_shrunk_away_are_deleted_whether_held_or_awaited(on_kubernetes, api):
    api.quota = 3
    held = find(on_kubernetes, "a").result(10)
    awaited = find(on_kubernetes, "b")
    wait_until(lambda: on_kubernetes.news)
    on_kubernetes.cancel("b")
    assert "no longer wants" in str(awaited.exception(10))
    for host in held:
        host.is_surplus = True
        on_kubernetes.release(host)
    assert not api.made
    assert api.graces == [1, None, None], "only a pod that was leased can have anything to save"


@pytest.mark.parametrize("labels", [{}, {"topology.example.com/rack": "r7", "track": "stable"}])
def test_a_pods_rack_is_its_label_or_else_its_node(on_kubernetes, labels):
    on_kubernetes._job.monarch.kubernetes.node_selector = labels
    (host,) = find(on_kubernetes, "a", 1).result(10)
    assert host.rack == ("r7" if labels else host.host)


def test_pods_on_one_node_have_names_of_their_own_and_the_node_is_retired_by_any(on_kubernetes, monkeypatch):
    monkeypatch.setattr(on_kubernetes, "_lease", lambda connection, node: FakeLease("node"))
    first, second, third = find(on_kubernetes, "a", 3).result(10)
    assert (first.host, second.host, third.host) == ("node", "node#2", "node#3")
    on_kubernetes.release(second)
    assert pods_of(find(on_kubernetes, "b", 1)) == ["node#2"]
    assert on_kubernetes.retire(third.host, 0) and "['node']" in str(on_kubernetes._manifest("p")["spec"])
    assert pods_of(find(on_kubernetes, "c", 1)) == ["node"]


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


def test_local_spare_hosts_have_gpus_of_their_own_and_a_retired_one_blocks_no_other(cluster_job, monkeypatch):
    monkeypatch.setattr(rocm, "count_devices", lambda: 6)
    with pytest.raises(ConfigError, match=r"take 4 of this machine's 6 GPUs.*lower monarch\.num_spare_hosts"):
        open_scheduler(cluster_job(procs_per_host=2, num_spare_hosts=2))
    scheduler = open_scheduler(cluster_job(procs_per_host=2, num_spare_hosts=1))
    scheduler._log = "a fake"

    def start_no_worker(name, share, log):
        scheduler._workers[name] = local._Worker(share, None, None)
        return scheduler._place(share)

    monkeypatch.setattr(scheduler, "_start_worker", start_no_worker)
    assert [each.devices for each in scheduler._try_to_acquire("a", 2)] == [(0, 1), (2, 3)]
    assert scheduler._try_to_acquire("b", 2) is None
    assert scheduler.retire(scheduler._name(0), 2) and not scheduler.retire(scheduler._name(1), 2)
    (spare,) = scheduler._try_to_acquire("c", 1)
    assert spare.devices == (4, 5) and not spare.shares_devices and scheduler.capacity() == 2


def test_a_lost_answer_makes_no_second_pod(on_kubernetes, api):
    api.loses_answer = True
    assert pods_of(find(on_kubernetes, "a")) == list(api.made)


def test_a_silent_pod_is_deleted_and_its_node_avoided(on_kubernetes, api):
    silent, sound = find(on_kubernetes, "a").result(10)
    on_kubernetes.lease_of(silent).is_silent = True
    on_kubernetes.release(silent)
    (new,) = pods_of(find(on_kubernetes, "b", 1))
    assert api.made.keys() == {sound.host, new}
    assert silent.host in str(api.made[new]["spec"]["affinity"])


def test_skypilots_spare_nodes_are_kept_from_idling_out(cluster_job, monkeypatch):
    nodes = [net.listen(net.LOOPBACK) for _ in range(4)]
    monkeypatch.setenv(skypilot.NODE_IPS, "\n".join("{}:{}".format(*node.getsockname()) for node in nodes))
    monkeypatch.setattr(skypilot, "_VISIT_SECONDS", 0.05)
    scheduler = open_scheduler(cluster_job(scheduler="skypilot", skypilot={"num_spare_nodes": 1}))
    scheduler._take(2)
    scheduler._prepare()
    try:
        nodes[-1].settimeout(10)
        for _ in range(2):
            nodes[-1].accept()[0].close()
    finally:
        scheduler._closed.set()
        for node in nodes:
            node.close()
