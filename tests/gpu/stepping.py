"""Programs that take deterministic steps, in several frameworks. Takes `Child`'s orders.

A busy one steps on a thread of its own until it is told to finish; an idle one steps on request.
Either way the result depends only on the number of steps, so it can be compared with a rerun.
"""

import hashlib
import json
import os
import sys
import threading

from refusals import repeater


def jax_program():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    assert jax.default_backend() == "gpu"
    state = [jax.numpy.arange(WORDS, dtype="uint32")]
    advance = jax.jit(lambda x: x * 1664525 + jax.numpy.roll(x, 1) + 1)

    def step():
        state[0] = advance(state[0]).block_until_ready()

    return step, lambda: jax.device_get(state[0]), jax.numpy.zeros


def cupy_program():
    import cupy

    state = cupy.arange(WORDS, dtype="uint32")

    def step():
        state[:] = state * 1664525 + cupy.roll(state, 1) + 1
        cupy.cuda.Device().synchronize()

    return step, state.get, cupy.zeros


def torch_program(as_graph=False, capturing=False):
    import torch

    state = torch.arange(WORDS, device="cuda")

    def advance():
        state.copy_(state * 1664525 + state.roll(1) + 1)

    advance()

    def capture():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            advance()
        return graph

    graph = capture() if as_graph else None

    def step():
        capture().replay() if capturing else graph.replay() if as_graph else advance()
        (done := torch.cuda.Event()).record()
        while not done.query():
            pass
        torch.cuda.synchronize()

    def zeros(count, dtype):
        return torch.zeros(count, dtype=getattr(torch, dtype), device="cuda")

    return step, lambda: state.cpu().numpy(), zeros


PROGRAMS = {
    "jax": jax_program,
    "cupy": cupy_program,
    "torch": torch_program,
    "graph": lambda: torch_program(as_graph=True),
    "capturing": lambda: torch_program(capturing=True),
}
spec = json.loads(sys.stdin.readline())
WORDS = spec.get("words", 1 << 20)
os.environ.update(spec.get("variables", {}))
advance, result, make_zeros = PROGRAMS[spec["program"]]()
zeros = [make_zeros(1 << 28, "int32") for _ in range(spec.get("zeros_gib", 0))]
patiently = repeater(spec.get("patient"))
steps, stop, profilers = 0, threading.Event(), []


def step():
    global steps
    patiently(advance)
    steps += 1


def keep_stepping():
    while not stop.wait(spec.get("pause", 0.002)):
        step()


for _ in range(spec.get("steps", 1)):
    step()
stepper = threading.Thread(target=keep_stepping, daemon=True)
if spec.get("busy"):
    stepper.start()
print(json.dumps({"pid": os.getpid()}), flush=True)
for line in sys.stdin:
    order, answer = json.loads(line), {}
    if order["do"] == "step":
        step()
    elif order["do"] == "profile":
        import torch

        profilers.append(torch.profiler.profile())
        profilers[-1].start()
        torch.cuda.synchronize()
    elif order["do"] == "end profile":
        profilers[-1].stop()
        answer["launches"] = sum("LaunchKernel" in each.name for each in profilers[-1].events())
    elif order["do"] == "finish":
        assert stepper.is_alive() or not (spec.get("busy") and spec.get("patient")), "a step failed"
        stop.set()
        if spec.get("busy"):
            stepper.join()
        assert not any(each.any() for each in zeros), "its zeros have changed"
        answer["digest"] = hashlib.sha256(result().tobytes()).hexdigest()
    print(json.dumps(answer | {"steps": steps}), flush=True)
os._exit(0)
