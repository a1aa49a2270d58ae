"""A deterministic training loop that takes orders as `Child` gives them."""

import hashlib
import json
import os
import sys
import threading
import time

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch


def main():
    spec = json.loads(sys.stdin.readline())
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    layers = [torch.nn.Linear(256, 2048), torch.nn.GELU(), torch.nn.Dropout(0.1)]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(2048, 1)).cuda()
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-4)
    inputs = torch.randn(4096, 256)
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True).sin()),
        batch_size=256,
        num_workers=spec.get("workers", 0),
        persistent_workers="workers" in spec,
        pin_memory="workers" in spec,
    )
    ballast = [torch.rand(1 << 28, device="cuda") for _ in range(spec.get("ballast_gib", 0))]
    ballast += [torch.zeros(1 << 28, device="cuda") for _ in range(spec.get("zeros_gib", 0))]
    digest = hashlib.sha256()
    steps, stop = [0], threading.Event()

    def train():
        while True:
            for batch, wanted in loader:
                if stop.is_set() or steps[0] == spec.get("steps"):
                    return
                optimiser.zero_grad()
                (model(batch.cuda()) - wanted.cuda()).square().mean().backward()
                optimiser.step()
                steps[0] += 1
                time.sleep(0 if "steps" in spec else spec.get("pause", 0.03))

    trainer = threading.Thread(target=train, daemon=True)
    trainer.start()
    while not steps[0]:
        time.sleep(0.01)
    print(json.dumps({"pid": os.getpid()}), flush=True)
    for line in sys.stdin:
        if json.loads(line)["do"] == "finish":
            if "steps" not in spec:
                stop.set()
            trainer.join()
            for tensor in [
                *model.parameters(),
                *(each.view(torch.int32).sum() for each in ballast),
            ]:
                digest.update(tensor.detach().cpu().numpy().tobytes())
        print(json.dumps({"steps": steps[0], "weights": digest.hexdigest()}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
