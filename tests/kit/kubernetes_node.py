"""A real Kubernetes node in a sandbox, with deploy/chart and stand-in servers on it."""

import hashlib
import json
import os
import sys

from helpers import ROOT, eventually
from sandbox import SERVER, archive, oci_mounts

from ckpttui.helper import library

PATIENCE = 180
_CONTAINERD = """
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/box:1"
# No pod is to be safer from the OOM killer than the rest of the machine.
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni.bin_dir = "/opt/cni/bin"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { NoNewKeyring = true }
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]
runtime_type = "io.containerd.runc.v2"
options = { NoNewKeyring = true }
base_runtime_spec = "/etc/containerd/nvidia.json"
"""
# A network plugin that gives each pod a link to the node, and to nothing else.
_NETWORK_PLUGIN = """#!/bin/sh -e
[ "$CNI_COMMAND" = ADD ] || exit 0
inside() { nsenter --net="$CNI_NETNS" ip "$@"; }
inside link set lo up
[ "$CNI_IFNAME" != lo ] || exec echo '{"cniVersion": "0.4.0"}'
n=$(flock /run/pods sh -c 'echo >>/run/pods; wc -l </run/pods')
ip link add pod$n type veth peer name eth0 netns "$(basename "$CNI_NETNS")"
ip address add 10.88.$n.1/24 dev pod$n
ip link set pod$n up
inside address add 10.88.$n.2/24 dev eth0
inside link set eth0 up
echo '{"cniVersion": "0.4.0", "interfaces": [{"name": "eth0", "sandbox": "'$CNI_NETNS'"}],
    "ips": [{"version": "4", "address": "10.88.'$n'.2/24", "interface": 0}]}'
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": "127.0.0.1",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "failCgroupV1": False,
    "failSwapOn": False,
    "protectKernelDefaults": True,
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "0%", "nodefs.available": "0%", "imagefs.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
    "resolvConf": "",
    "syncFrequency": "5s",
}
_NO_PRIVILEGES = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


class Node:
    """Its pods go in the namespace `team`, which admits only the most restricted ones."""

    def __init__(self, host):
        self.host = host
        self._start_containerd()
        self._start_control_plane()
        self._start_kubelet()
        self.apply(
            {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}, "nvidia"
        )
        self.kubectl("create", "namespace", "team")
        self.kubectl("label", "namespace", "team", "pod-security.kubernetes.io/enforce=restricted")
        self.kubectl("label", "node", "node", "nvidia.com/gpu.present=true")
        # What NVIDIA's device plugin offers with time-slicing.
        slices = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "8"}}})
        self.kubectl("patch", "node", "node", "--subresource=status", "--patch", slices)
        self._await("kubectl", "get", "serviceaccount", "default")

    def _await(self, *command):
        eventually(lambda: self.host.succeeds(*command), PATIENCE)

    def _start_containerd(self):
        host = self.host
        spec = json.loads(host.run("ctr", "oci", "spec"))
        spec["process"].pop("rlimits")
        spec["process"]["env"] = [f"CKPTTUI_SIMULATION={host.simulation.directory}"]
        spec["mounts"] += oci_mounts(host.gpu_mounts())
        host.write("/etc/containerd/nvidia.json", json.dumps(spec))
        host.write("/etc/containerd/config.toml", _CONTAINERD)
        host.write("/opt/cni/bin/link", _NETWORK_PLUGIN)
        host.run("sh", "-ec", "cd /opt/cni/bin; chmod +x link; ln -s link loopback")
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "link"}]}
        host.write("/etc/cni/net.d/pods.conflist", json.dumps(network))
        host.start("containerd", "containerd")
        self._await("ctr", "version")
        self._add_image("box")
        # It has what deploy/Dockerfile puts in the real one.
        files = {
            "box/python": f'#!/box/sh\nexec {sys.executable} "$@"\n'.encode(),
            "box/ckpttui": f'#!/box/sh\nexec {sys.executable} -m ckpttui "$@"\n'.encode(),
            f"helper/{library.PATH.name}": library.PATH.read_bytes(),
        }
        self._add_image("ckpttui", files)

    def _add_image(self, name, files=None):
        layer = self.host.image(name, files).read_bytes()
        config = {
            "architecture": "amd64",
            "os": "linux",
            "config": {"Cmd": ["sleep", "1d"], "Env": ["PATH=/box", "LANG=C.UTF-8"]},
            "rootfs": {
                "type": "layers",
                "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"],
            },
        }
        manifest = [{"Config": "config", "RepoTags": [f"localhost/{name}:1"], "Layers": ["layer"]}]
        parts = {"config": config, "manifest.json": manifest}
        contents = {"layer": layer} | {k: json.dumps(x).encode() for k, x in parts.items()}
        (path := self.host.directory / "image.tar").write_bytes(archive(contents))
        self.host.run("ctr", "--namespace=k8s.io", "images", "import", path)

    def _start_control_plane(self):
        host, token, key = self.host, os.urandom(16).hex(), "/run/accounts.key"
        host.write("/run/tokens.csv", f"{token},admin,admin,system:masters\n")
        cluster = {
            "server": "https://127.0.0.1:6443",
            "certificate-authority": "/run/certs/apiserver.crt",
        }
        config = {
            "current-context": "test",
            "contexts": [
                {
                    "name": "test",
                    "context": {"cluster": "test", "user": "admin", "namespace": "team"},
                }
            ],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
        }
        host.write("/root/.kube/config", json.dumps(config))
        host.run("openssl", "genrsa", "-out", key, "2048")
        host.start("etcd", "etcd", "--data-dir=/run/etcd")
        host.start(
            "apiserver",
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=/run/certs",
            "--token-auth-file=/run/tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://localhost",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--kubelet-preferred-address-types=Hostname",
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        )
        eventually(host.path("/run/certs/apiserver.crt").exists, PATIENCE)
        self._await("kubectl", "get", "--raw=/readyz")
        common = ["--kubeconfig=/root/.kube/config", "--leader-elect=false", "--secure-port=0"]
        host.start("scheduler", "kube-scheduler", *common)
        signing = [
            f"--service-account-private-key-file={key}",
            "--root-ca-file=/run/certs/apiserver.crt",
        ]
        host.start("controllers", "kube-controller-manager", *common, *signing)

    def _start_kubelet(self):
        host = self.host
        most_files = int(host.run("sh", "-c", "ulimit -Hn"))
        host.write("/run/kubelet.json", json.dumps(_KUBELET | {"maxOpenFiles": most_files}))
        host.run("ip", "address", "add", "10.88.0.1/32", "dev", "lo")  # it refuses 127.0.0.1
        files = ["--config=/run/kubelet.json", "--kubeconfig=/root/.kube/config"]
        host.start("kubelet", "kubelet", *files, "--node-ip=10.88.0.1")
        self._await("kubectl", "wait", "--for=condition=Ready", "node/node")

    def kubectl(self, *arguments, **options):
        return self.host.run("kubectl", *arguments, **options)

    def apply(self, manifest, name=None):
        named = manifest | ({"metadata": {"name": name}} if name else {})
        self.kubectl("apply", "--filename=-", input=json.dumps(named))

    def install(self, *settings, wait=True):
        """Installs or upgrades the chart."""
        values = [
            "image=localhost/ckpttui:1",
            "hostDirectory=/var/tmp/ckpttui",
            "bounds.minIdle=1s",
            *settings,
        ]
        self.host.run(
            *("helm", "upgrade", "--install", "ckpttui", ROOT / "deploy/chart"),
            *("--namespace=ckpttui", "--create-namespace", *(f"--set={each}" for each in values)),
        )
        if wait:
            self.of_chart("rollout", "status", "daemonset/ckpttui", f"--timeout={PATIENCE}s")
            eventually(lambda: len(self.sharer_pods()) == 1, PATIENCE)
        # The API server takes a moment to follow a new policy.
        trial = json.dumps(self.pod("trial", 1))
        creation = ["create", "--dry-run=server", "--output=json", "--filename=-"]
        eventually(lambda: "ckpttui-helper" in self.kubectl(*creation, input=trial))

    def of_chart(self, *arguments):
        return self.kubectl("--namespace=ckpttui", *arguments)

    def sharer_pods(self):
        return self.of_chart("get", "pods", "--output=name").split()

    def pod(self, name, mib, memory="1Gi", **annotations):
        """deploy/pod.yaml, with a stand-in for its server and with no privileges."""
        reading = ["create", "--dry-run=client", "--output=json", "--filename"]
        pod = json.loads(self.kubectl(*reading, ROOT / "deploy/pod.yaml"))
        pod["metadata"]["name"] = name
        pod["metadata"]["annotations"] |= {
            f"ckpttui.io/{key.replace('_', '-')}": value for key, value in annotations.items()
        }
        user = {"runAsUser": 1234, "runAsGroup": 1234, "runAsNonRoot": True}
        pod["spec"]["securityContext"] = user | {"seccompProfile": {"type": "RuntimeDefault"}}
        pod["spec"]["terminationGracePeriodSeconds"] = 120
        (server,) = pod["spec"]["containers"]
        server |= {"image": "localhost/box:1", "securityContext": _NO_PRIVILEGES}
        server["args"] = [*SERVER, name, str(mib), "8000"]
        server["resources"]["limits"]["memory"] = memory
        for probe in ("startupProbe", "livenessProbe"):
            server[probe] |= {"periodSeconds": 1, "timeoutSeconds": 20}
        return pod

    def serve(self, name, mib, **options):
        self.apply(self.pod(name, mib, **options))
        return self.host.server(name)

    def restarts(self, name):
        path = "--output=jsonpath={.status.containerStatuses[0].restartCount}"
        return int(self.kubectl("get", "pod", name, path))

    def describe(self):
        """For a test that has failed."""
        script = """kubectl get pods --all-namespaces; kubectl get events --all-namespaces | tail
            kubectl --namespace=ckpttui logs --prefix --all-containers --tail=40 \
                --selector=app.kubernetes.io/name=ckpttui
            for pod in $(kubectl get pods --output=name); do kubectl logs --tail=10 $pod; done"""
        done = self.host.attempt("sh", "-c", script)
        return done.stdout + done.stderr
