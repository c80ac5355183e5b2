"""DCL under Accelerate, with gradient accumulation: a step is counted at each update."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

import dcl_fast as dcl

torch.manual_seed(0)
accelerator = Accelerator(gradient_accumulation_steps=2)
points = torch.randn(2048, 2, device=accelerator.device)
labels = (points.prod(1) > 0).long()

nets = [nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)) for _ in range(4)]
models = accelerator.prepare(*nets)
optimizers = accelerator.prepare(
    *(torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in models)
)
communicator = dcl.Communicator(models, every=10)

for _ in range(600):
    with accelerator.accumulate(*models):
        for model, optimizer in zip(models, optimizers, strict=True):
            rows = torch.randint(len(points), (32,))
            accelerator.backward(F.cross_entropy(model(points[rows]), labels[rows]))
            optimizer.step()
            optimizer.zero_grad()
    if accelerator.sync_gradients:
        communicator.step()

print(f"accuracy {(models[0](points).argmax(1) == labels).float().mean():.3f}")
