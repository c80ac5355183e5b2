"""DCL in a loop of your own: the two marked lines are all that it adds."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import dcl_fast as dcl

torch.manual_seed(0)
points = torch.randn(2048, 2)
labels = (points.prod(1) > 0).long()

first = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
models = [copy.deepcopy(first) for _ in range(4)]
optimizers = [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9) for model in models]
communicator = dcl.Communicator(models, beta=1, every=2, extrapolate=True)  # DCL

for _ in range(300):
    for model, optimizer in zip(models, optimizers, strict=True):
        rows = torch.randint(len(points), (64,))
        F.cross_entropy(model(points[rows]), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    communicator.step()  # DCL

print(f"accuracy {(models[0](points).argmax(1) == labels).float().mean():.3f}")
