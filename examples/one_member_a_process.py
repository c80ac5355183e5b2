"""Run with: torchrun --nproc-per-node 2 examples/one_member_a_process.py"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import dcl_fast as dcl

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")

torch.manual_seed(dist.get_rank())  # own weights and own batches; no DistributedDataParallel
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
communicator = dcl.Communicator([model], every=10, group=dist.group.WORLD)

for _ in range(300):
    points = torch.randn(64, 2, device=device)
    F.cross_entropy(model(points), (points.prod(1) > 0).long()).backward()
    optimizer.step()
    optimizer.zero_grad()
    communicator.step()

if dist.get_rank() == 0:
    points = torch.randn(2048, 2, device=device)
    print(f"accuracy {(model(points).argmax(1) == (points.prod(1) > 0)).float().mean():.3f}")
dist.destroy_process_group()
