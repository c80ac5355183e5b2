"""One LightningModule holds the members, and a callback exchanges among them."""

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dcl_fast.integrations.lightning import DCLCallback

MEMBERS = 4


class Members(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.nets = nn.ModuleList(
            nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)) for _ in range(MEMBERS)
        )

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        # Each member takes its own slice of the batch. A sum gives each its own gradient.
        slices = zip(self.nets, *(tensor.chunk(MEMBERS) for tensor in batch), strict=True)
        return sum(F.cross_entropy(net(x), y) for net, x, y in slices)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


torch.manual_seed(0)
points = torch.randn(2048, 2)
labels = (points.prod(1) > 0).long()
module = Members()
trainer = lightning.Trainer(
    max_steps=300,
    callbacks=[DCLCallback("nets", every=10)],
    devices=1,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(module, DataLoader(TensorDataset(points, labels), 64 * MEMBERS, shuffle=True))
print(f"accuracy {(module.nets[0](points).argmax(1) == labels).float().mean():.3f}")
