"""Two processes that share one tensor through CUDA IPC."""

import json
import os
import sys

import torch
import torch.multiprocessing as multiprocessing


def importer(connection):
    tensor = connection.recv()
    while True:
        connection.send(tensor.sum().item())
        connection.recv()


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=importer, args=(theirs,))
    child.start()
    shared = torch.ones(1024, device="cuda")
    ours.send(shared)
    ours.recv()
    sys.stdin.readline()
    print(json.dumps({"pid": os.getpid(), "importer": child.pid}), flush=True)
    for _ in sys.stdin:
        ours.send(None)
        print(json.dumps(ours.recv()), flush=True)
    os._exit(0)
