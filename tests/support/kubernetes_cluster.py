"""A real Kubernetes of one node, on the lab's host `ctl`."""

import contextlib
import json
import os
import secrets
import sys
from pathlib import Path

from cluster_drills import ON_THE_CPU
from cluster_packages import IMAGE, kubernetes_tools
from jobs import SUPPORT
from lab_network import CHECKOUT, SUBNETS, address, python_paths, wait_until
from lab_packages import run

API_HOST, API_PORT = address("ctl"), 6443
_CGROUPS = Path("/sys/fs/cgroup")
# The kubelet would write these for the whole machine, unless it reads what it wants.
_KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


@contextlib.contextmanager
def removing_new_cgroups():
    """Enter it before the network, whose end kills the containers and so leaves their cgroups."""

    def find():
        return {path for pattern in ("k8s.io/**", "*/k8s.io/**") for path in _CGROUPS.glob(pattern)}

    def remove():
        for path in sorted({path.resolve() for path in find() - before}, reverse=True):
            with contextlib.suppress(OSError):
                path.rmdir()
        return find() <= before

    before = find()
    try:
        yield
    finally:
        wait_until(remove)


class Kubernetes:
    """Its GPUs and NICs are fake: the node declares them, and pods are scheduled by their count."""

    def __init__(self, network):
        self._network, self._tools = network, kubernetes_tools()
        self._state = state = network.folder / "kubernetes"
        folders = [self._tools / folder for folder in ("env/bin", "deb/usr/bin", "deb/usr/sbin")]
        self.environment = {
            "PATH": os.pathsep.join([*map(str, folders), os.environ["PATH"]]),
            "KUBECONFIG": str(state / "kubeconfig"),
            "KUBECACHEDIR": str(state / "cache"),
        }
        for folder in ("cni", "lib", "log"):
            (state / folder).mkdir(parents=True)
        self._write_files()
        self._keep_to_own_folders()

        etcd = "http://127.0.0.1:2379"
        self._start("etcd", data_dir="etcd", listen_client_urls=etcd, advertise_client_urls=etcd)
        self._start("containerd", config="containerd.toml")
        self._start(
            "kube-apiserver", etcd_servers=etcd, watch_cache="false", cert_dir="certificates",
            bind_address=API_HOST, advertise_address=API_HOST, service_cluster_ip_range="10.64.0.0/24",
            token_auth_file="tokens.csv", authorization_mode="RBAC", service_account_issuer="https://lab",
            service_account_key_file="accounts.key", service_account_signing_key_file="accounts.key",
            kubelet_preferred_address_types="InternalIP",
        )  # fmt: skip
        self._await("ctr", "--namespace=k8s.io", "images", "import", self._tools / "image.tar")
        self._await("kubectl", "get", "--raw=/readyz")
        client = {"kubeconfig": "kubeconfig", "leader_elect": "false", "secure_port": 0}
        self._start("kube-scheduler", **client)
        self._start(
            "kube-controller-manager", **client, service_account_private_key_file="accounts.key",
            root_ca_file="certificates/apiserver.crt", flex_volume_plugin_dir=state / "plugins",
        )  # fmt: skip
        self._start("kubelet", config="kubelet.json", kubeconfig="kubeconfig", node_ip=API_HOST)
        self._await("kubectl", "wait", "node/ctl", "--for=condition=Ready")
        self._await("kubectl", "get", "serviceaccount/default")
        self.set_gpus(2)
        self.kubectl("taint", "node", "ctl", "accelerator=fake:NoSchedule")

    def set_gpus(self, count):
        devices = {"amd.com/gpu": str(count), "rdma/hca": "8"}
        patch = json.dumps({"status": {"capacity": devices, "allocatable": devices}})
        self.kubectl("patch", "node/ctl", "--subresource=status", f"--patch={patch}")

    def on(self, cwd="/"):
        return [
            *self._network.on("ctl", cwd),
            *(f"{name}={value}" for name, value in self.environment.items()),
        ]

    def kubectl(self, *words, **options):
        return run(*self.on(), "kubectl", *words, **options)

    def get(self, kinds, *options):
        return json.loads(self.kubectl("get", kinds, "--output=json", *options))["items"]

    def settings(self, shared):
        """A `[monarch.kubernetes]` table. The image is empty, so pods mount this machine's programs."""
        programs = ["/usr", "/etc/alternatives", "/etc/ld.so.cache", *python_paths()]
        return {
            "image": IMAGE,
            "python": sys.executable,
            "resources": {'"rdma/hca"': 1},  # TOML needs this key quoted.
            "controller_resources": {"cpu": "100m"},
            "shared_memory": "64Mi",
            "tolerations": [{"key": "accelerator", "operator": "Exists"}],
            "volumes": [
                {"mount_path": str(p), "source": {"hostPath": {"path": str(p)}}, "read_only": p != shared}
                for p in [*programs, shared]
            ],
            "environment": {
                **ON_THE_CPU,
                "PYTHONPATH": f"{CHECKOUT}:{SUPPORT}",
                # No kube-proxy runs, so the API server's Service does not work.
                "KUBERNETES_SERVICE_HOST": API_HOST,
                "KUBERNETES_SERVICE_PORT": str(API_PORT),
            },
        }

    def _start(self, program, **options):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        self._network.start(program, [*self.on(self._state), program, *flags])

    def _await(self, *command):
        def succeeds():
            with contextlib.suppress(RuntimeError):
                return run(*self.on(), *command) is not None

        wait_until(succeeds, 180)

    def _keep_to_own_folders(self):
        def mount(*words):
            self._network.run("ctl", "mount", *words)

        mount("-t", "tmpfs", "run", "/run")
        for name in ("lib", "log"):
            mount("--bind", self._state / name, f"/var/{name}")
        for name, value in _KERNEL_SETTINGS.items():
            (stand_in := self._state / name.replace("/", ".")).write_text(f"{value}\n")
            mount("--bind", stand_in, f"/proc/sys/{name}")
        mount("--make-rshared", "/")

    def _write_files(self):
        state, token = self._state, secrets.token_hex(16)
        run("openssl", "genrsa", "-out", state / "accounts.key", "2048")
        (state / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        runtime = {
            "sandbox_image": IMAGE,
            "restrict_oom_score_adj": True,
            "disable_apparmor": True,
            "disable_hugetlb_controller": True,
            "cni.bin_dir": f"{self._tools}/deb/usr/lib/cni",
            "cni.conf_dir": f"{state}/cni",
        }
        lines = ["version = 2", f'plugins."io.containerd.internal.v1.opt".path = "{state}/opt"']
        lines += [f'plugins."io.containerd.grpc.v1.cri".{k} = {json.dumps(v)}' for k, v in runtime.items()]
        (state / "containerd.toml").write_text("\n".join(lines) + "\n")

        server = {
            "server": f"https://{API_HOST}:{API_PORT}",
            "certificate-authority": f"{state}/certificates/apiserver.crt",
        }
        addresses = {
            "type": "host-local",
            "subnet": "10.63.0.0/24",
            "routes": [{"dst": f"{SUBNETS['eth0']}.0/24"}],
        }
        documents = {
            "kubeconfig": {
                "current-context": "lab",
                "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
                "clusters": [{"name": "lab", "cluster": server}],
                "users": [{"name": "admin", "user": {"token": token}}],
            },
            "cni/pods.conflist": {
                "cniVersion": "0.4.0",
                "name": "pods",
                "plugins": [{"type": "bridge", "bridge": "pods", "isGateway": True, "ipam": addresses}],
            },
            "kubelet.json": {
                "apiVersion": "kubelet.config.k8s.io/v1beta1",
                "kind": "KubeletConfiguration",
                "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
                "volumePluginDir": f"{state}/plugins",
                # It serves anyone, and only the lab's hosts can reach it.
                "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
                "authorization": {"mode": "AlwaysAllow"},
                # The machine's cgroups, swap, firewall and disk are not its to manage.
                "cgroupsPerQOS": False,
                "enforceNodeAllocatable": [],
                "failSwapOn": False,
                "oomScoreAdj": 0,
                "makeIPTablesUtilChains": False,
                "evictionHard": {"memory.available": "100Mi"},
                "imageGCHighThresholdPercent": 100,
            },
        }
        for name, document in documents.items():
            (state / name).write_text(json.dumps(document))
