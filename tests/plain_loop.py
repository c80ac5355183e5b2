"""DCL training as a plain loop. Every schedule must train exactly as this does."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import dcl_fast as dcl
from dcl_fast.data.order import ShuffledOrder
from dcl_fast.data.tensor_data import INDEX_MASK
from dcl_fast.seeding import derive_seed


def get_epoch_keys(sample_count, seed, member, epoch):
    """Return a member's samples for one epoch, in order."""
    order = ShuffledOrder(sample_count, sample_count, seed)
    order.set_epoch(epoch)
    return order.get_keys([member], range(1), torch.device("cpu"))[0]


def make_images(count=44, seed=1):
    inputs = torch.randn(count, 2, 6, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs.flatten(1)[:, :3].argmax(1))


@dataclass
class Recipe:
    """BatchNorm, optional dropout, a short last batch, a learning rate that changes at every step,
    and an exchange period that does not divide the epoch."""

    members: int = 3
    dropout: float = 0.0
    device: str = "cpu"
    batch_size: int = 8
    every: int = 4
    seed: int = 7

    def make_model(self):
        return nn.Sequential(
            nn.Conv2d(2, 4, 3),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.Dropout(self.dropout),
            nn.Flatten(),
            nn.Linear(64, 3),
        )

    def make_optimizer(self, parameters):
        return torch.optim.SGD(parameters, 0.125, 0.9, weight_decay=1e-3, fused=True)

    def make_scheduler(self, optimizer):
        # Exact in float32, because a CUDA graph reads its learning rate from a tensor.
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step % 32 / 64)

    def create_trainer(self, **options):
        defaults = {
            "optimizer": self.make_optimizer,
            "scheduler": self.make_scheduler,
            "scheduler_interval": "step",
            "every": self.every,
            "batch_size": self.batch_size,
            "shared_init": False,
            "seed": self.seed,
            "device": self.device,
            "precision": "float32",
            "channels_last": False,
            "progress": False,
        }
        return dcl.Trainer(self.make_model, self.members, **defaults | options)

    def run_plain_loop(self, data, epochs, bfloat16=False, **exchange_options):
        models = []
        for member in range(self.members):
            torch.manual_seed(derive_seed(self.seed, "init", member))
            models.append(self.make_model().to(self.device))
        optimizers = [self.make_optimizer(model.parameters()) for model in models]
        schedulers = [self.make_scheduler(optimizer) for optimizer in optimizers]
        communicator = dcl.Communicator(models, every=self.every, **exchange_options)
        for epoch in range(epochs):
            keys = [get_epoch_keys(len(data), self.seed, i, epoch) for i in range(self.members)]
            for batches in (torch.stack(keys) & INDEX_MASK).split(self.batch_size, 1):
                for member, indices in enumerate(batches):
                    inputs, targets = (tensor.to(self.device) for tensor in data[indices])
                    torch.manual_seed(derive_seed(self.seed, "step", member, communicator.steps))
                    with torch.autocast(self.device, torch.bfloat16, bfloat16):
                        output = models[member](inputs)
                    F.cross_entropy(output.float(), targets).backward()
                    optimizers[member].step()
                    optimizers[member].zero_grad()
                    schedulers[member].step()
                communicator.step()
        return models


def assert_same_state(actual_models, expected_models, **tolerance):
    """Without a tolerance, the states must be equal bit for bit."""
    actual = [model.state_dict() for model in actual_models]
    expected = [model.state_dict() for model in expected_models]
    torch.testing.assert_close(actual, expected, **tolerance or {"rtol": 0, "atol": 0})
