"""A regression on a table, with a sampler and early stopping: from rows to a saved network.

The rows here are drawn from Friedman's first problem. Put your own in `features` and `targets`.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import dcl_fast as dcl

torch.manual_seed(0)
features = torch.rand(3000, 8)
a, b, c, d, e = features.T[:5]
targets = 10 * (torch.pi * a * b).sin() + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e + torch.randn(3000)
targets = ((targets - targets[:2000].mean()) / targets[:2000].std())[:, None]
train, val, test = (
    TensorDataset(features[rows], targets[rows])
    for rows in (slice(2000), slice(2000, 2500), slice(2500, None))
)
# Extreme targets are rare, so they are drawn more often.
sampler = WeightedRandomSampler(1 + train.tensors[1].abs()[:, 0], len(train))


def make_model():
    return nn.Sequential(
        nn.BatchNorm1d(8),
        nn.Linear(8, 64),
        nn.GELU(),
        nn.Linear(64, 64),
        nn.GELU(),
        nn.Linear(64, 1),
    )


trainer = dcl.Trainer(
    make_model,
    members=4,
    optimizer=lambda parameters: torch.optim.AdamW(parameters, 3e-3),
    loss=F.mse_loss,
    metrics={"mae": F.l1_loss},
    callbacks=[dcl.EarlyStopping("mae", patience=4)],
)
trainer.fit(DataLoader(train, 32, sampler=sampler), val, epochs=200)
print(f"stopped after epoch {trainer.epoch}; the best was {trainer.summary['best']['epoch']}")
torch.save(trainer.average(best=True).state_dict(), "regression.pt")

# From here on, nothing needs dcl_fast.
network = make_model().eval()
network.load_state_dict(torch.load("regression.pt", map_location="cpu"))
with torch.no_grad():
    predictions, truth = network(test.tensors[0]), test.tensors[1]
print("predicted", *(f"{x:.2f}" for x in predictions[:5, 0]))
print("true     ", *(f"{x:.2f}" for x in truth[:5, 0]))
print(
    f"share of the test variance explained {1 - F.mse_loss(predictions, truth) / truth.var():.3f}"
)
