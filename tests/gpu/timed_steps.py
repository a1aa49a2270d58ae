"""Times a training step and a decoding step on layers of 1 GiB. Takes `Child`'s orders."""

import json
import os
import statistics
import sys
import time

import torch

WIDTH, LAYERS, BATCH, REPEATS = 16384, 4, 512, 30


def train():
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


@torch.no_grad()
def decode():
    """One token at a time reads every weight, and computes little."""
    for _ in range(20):
        model(batch[:1])


def seconds(step):
    began = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - began


sys.stdin.readline()
model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(LAYERS)))
optimizer, batch = torch.optim.Adam(model.parameters()), torch.rand(BATCH, WIDTH, device="cuda")
train(), decode()
print(json.dumps({"pid": os.getpid()}), flush=True)
for line in sys.stdin:
    step = {"train": train, "decode": decode}[json.loads(line)["do"]]
    print(json.dumps(statistics.median(seconds(step) for _ in range(REPEATS))), flush=True)
os._exit(0)
