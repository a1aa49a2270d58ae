"""deploy/chart on a real node. Every pod has its own pids and /dev, a memory limit, a user that is
not root, no capabilities, and the default seccomp profile."""

import json
import shlex

import pytest
from helpers import eventually
from kubernetes_node import PATIENCE, Node
from sandbox import sandbox

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def node(request, namespaces, helper_built):
    with sandbox(gpu_mib=getattr(request, "param", 256)) as host:
        made = Node(host)
        try:
            made.install()
            yield made
        finally:
            print(made.describe())


def await_listed(node, title, **wanted):
    eventually(lambda: wanted.items() <= node.host.listed(title).items(), PATIENCE)


def sharer_pid(node):
    sharers = json.loads(node.host.attempt_ckpttui("status", "--json").stdout)["sharers"]
    return sharers[0]["pid"] if sharers else None


def fetch(node, pod, port, *namespace):
    address = node.kubectl(*namespace, "get", pod, "--output=jsonpath={.status.podIP}")
    request = ["busybox", "wget", "-qO-", f"http://{address}:{port}/metrics"]
    return eventually(lambda: node.host.attempt(*request).stdout)


def metrics(node):
    return fetch(node, *node.sharer_pods(), 9842, "--namespace=ckpttui")


def test_pods_take_turns_pass_their_probes_asleep_and_end_in_their_grace_period(node, tmux):
    first, second = node.serve("first", 150), node.serve("second", 150)
    assert first.order("verify") and second.order("verify")
    await_listed(node, "first", sharing="asleep", pod="team/first")
    steps, probes = first.order("report")["steps"], int(fetch(node, "pod/first", 8000))
    eventually(lambda: int(fetch(node, "pod/first", 8000)) > probes + 3)
    assert node.host.listed("first")["sharing"] == "asleep"
    assert first.order("report")["steps"] == steps and node.restarts("first") == 0

    screen = ["kubectl", "--namespace=ckpttui", "exec", "-it", "daemonset/ckpttui", "--", "ckpttui"]
    tmux.run(shlex.join(node.host.entering(*screen)))
    tmux.wait_for("team/first")
    tmux.wait_for("team/second")
    assert 'name="team/first"' in metrics(node)

    node.kubectl("delete", "pod", "first")
    # It cleaned up by itself, so the kubelet did not have to kill it.
    assert (node.host.simulation.directory / "slots/first.ended").read_text() == "0"
    assert second.order("verify")


def test_annotations_opt_in_and_set_terms_within_the_bounds(node):
    outsider = node.pod("outsider", 16, share="false", idle="1s")
    node.apply(outsider)
    capped = node.serve("capped", 16, priority="99", max_memory="64Mi")
    await_listed(node, "capped", priority=10, max_memory_bytes=64 << 20)
    assert capped.order("allocate", mib=64) == 2
    node.apply(node.pod("capped", 16, idle="1s"))
    await_listed(node, "capped", sharing="asleep")
    node.host.server("outsider")
    await_listed(node, "outsider", sharing=None, guarded=False, state="running")

    for mistake, advice in [("idle=soon", "such as 30m"), ("prio=1", "/priority")]:
        done = node.host.attempt(
            "kubectl", "annotate", "pod/capped", "--overwrite", f"ckpttui.io/{mistake}"
        )
        assert done.returncode and advice in done.stderr

    # It has a helper of its own, which it cannot change, and none of the node's files.
    volumes = json.loads(node.kubectl("get", "pod/capped", "--output=json"))["spec"]["volumes"]
    assert {kind for each in volumes for kind in each} == {
        "name",
        "emptyDir",
        "downwardAPI",
        "projected",
    }
    change = node.host.attempt("kubectl", "exec", "capped", "--", "touch", "/ckpttui/helper/x")
    assert "Read-only" in change.stderr


def test_a_pod_keeps_its_own_containers_variables_and_injection(node):
    pod = node.pod("full", 16)
    (server,) = pod["spec"]["containers"]
    plain = {key: server[key] for key in ("image", "securityContext")}
    profiler = {"name": "CUDA_INJECTION64_PATH", "value": "/profiler.so"}
    own_name = {"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    server["env"] = [own_name, {"name": "B", "value": "$(A)"}, profiler]
    pod["spec"]["containers"].append({"name": "no-glibc", **plain})
    pod["spec"]["initContainers"] = [{"name": "own", "args": ["true"], **plain}]
    pod["spec"]["volumes"] = [{"name": "own", "emptyDir": {}}]
    node.apply(pod)
    node.kubectl("wait", "--for=condition=Ready", "pod/full", f"--timeout={PATIENCE}s")
    variables = node.kubectl("exec", "full", "--", "env").split()
    assert {"B=full", "CKPTTUI_CHAINED_INJECTION=/profiler.so"} <= set(variables)
    await_listed(node, "full", guarded=True)


@pytest.mark.parametrize("node", [1024], indirect=True)
def test_a_pod_is_never_killed_for_the_memory_that_its_sleep_takes(node):
    # A stand-in's GPU memory counts against its limit too. Neither has room for a second copy,
    # and the tight one has none even for what a park would leave on the GPU.
    large = node.serve("large", 600, memory="1100Mi", idle="1s")
    tight = node.serve("tight", 150, memory="250Mi", idle="1s")
    await_listed(node, "large", sharing="asleep", state="checkpointed")
    assert node.host.listed("large")["disk_bytes"] >= 150 << 20

    def refusals():
        lines = node.of_chart("logs", "daemonset/ckpttui").splitlines()
        return sum("(tight) alone" in line and "limit_in_bytes has room" in line for line in lines)

    # The sharer tries again once the process has given back its reserve.
    eventually(lambda: refusals() >= 2)
    assert large.order("verify") and tight.order("verify")
    assert node.restarts("large") == node.restarts("tight") == 0


def test_updates_and_crashes_wake_nobody_and_a_removal_wakes_everybody(node):
    host, sleeper = node.host, node.serve("sleeper", 16, idle="1s")
    await_listed(node, "sleeper", sharing="asleep")
    steps = sleeper.order("report")["steps"]

    def crash_the_container():
        path = '--output=jsonpath={.status.containerStatuses[?(@.name=="sharer")].containerID}'
        container = node.of_chart("get", *node.sharer_pods(), path).rpartition("/")[2]
        host.run("ctr", "--namespace=k8s.io", "tasks", "kill", "--all", "--signal=KILL", container)

    def crash_the_sharer():
        host.run("busybox", "kill", "-KILL", str(sharer_pid(node)))

    for end in (lambda: node.install("turn=10s"), crash_the_sharer, crash_the_container):
        before = sharer_pid(node)
        end()
        eventually(lambda old=before: sharer_pid(node) not in (None, old), PATIENCE)
        await_listed(node, "sleeper", sharing="asleep")
        assert sleeper.order("report")["steps"] == steps
    assert sleeper.order("verify")

    await_listed(node, "sleeper", sharing="asleep")
    assert "ckpttui_sleepers_without_sharer 0" in metrics(node)
    host.run("busybox", "kill", "-STOP", str(sharer := sharer_pid(node)))
    eventually(lambda: "ckpttui_sleepers_without_sharer 1" in metrics(node))

    # That sharer cannot wake anybody as its pod ends.
    host.run("helm", "uninstall", "ckpttui", "--namespace=ckpttui")
    eventually(lambda: "Terminating" in node.of_chart("get", "pods"))
    host.run("busybox", "kill", "-KILL", str(sharer))
    eventually(lambda: not node.sharer_pods(), PATIENCE)
    assert sleeper.order("verify")


def test_a_bad_update_leaves_the_old_sharer_on_duty(node):
    before = eventually(lambda: sharer_pid(node))
    node.install("turn=soon", wait=False)
    logs = ["kubectl", "--namespace=ckpttui", "logs", "--selector=app.kubernetes.io/name=ckpttui"]
    eventually(lambda: "not a duration" in node.host.attempt(*logs).stdout, PATIENCE)
    assert sharer_pid(node) == before
    assert node.serve("late", 16).order("verify")
    await_listed(node, "late", guarded=True)


def test_a_node_that_loses_its_sharer_goes_on_and_gets_every_pod_back(node):
    first, second = node.serve("first", 120), node.serve("second", 120)
    await_listed(node, "first", sharing="asleep")
    node.kubectl("label", "node", "node", "nvidia.com/gpu.present-")
    await_listed(node, "second", sharing=None)
    late = node.serve("late", 1, priority="3")
    eventually(lambda: "no sharer has answered" in node.kubectl("logs", "late"))
    node.kubectl("label", "node", "node", "nvidia.com/gpu.present=true")
    await_listed(node, "late", priority=3, guarded=True)
    assert all(each.order("verify") for each in (first, second, late))
