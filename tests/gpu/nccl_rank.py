"""A process group of one rank, which is all that NCCL allows on one GPU."""

import json
import os
import sys

import torch
from torch import distributed

# NCCL may print its version, and stdout is for answers.
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
os.environ["NCCL_SOCKET_IFNAME"] = "lo"


def reduced():
    ones = torch.ones(1024, device="cuda")
    distributed.all_reduce(ones)
    return ones.sum().item()


distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
reduced()
sys.stdin.readline()
print(json.dumps({"pid": os.getpid()}), file=answers, flush=True)
for _ in sys.stdin:
    print(json.dumps(reduced()), file=answers, flush=True)
os._exit(0)
