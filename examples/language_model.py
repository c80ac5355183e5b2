"""A small language model on an endless stream: from text to a saved network that writes.

    python examples/language_model.py [TEXT_FILE]

Without a file it learns from the source of Python's argparse module.
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import dcl_fast as dcl

CONTEXT, WIDTH, STEPS = 32, 48, 300
text = torch.tensor(list(Path(sys.argv[1] if sys.argv[1:] else argparse.__file__).read_bytes()))
train, held_out = text.tensor_split([int(0.9 * len(text))])


class Windows(IterableDataset):
    def __iter__(self):
        while True:
            start = torch.randint(len(train) - CONTEXT, ()).item()
            window = train[start : start + CONTEXT + 1]
            yield window[:-1], window[1:]


class ByteModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.block = nn.TransformerEncoderLayer(
            WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, tokens):
        """Scores for each next byte, as cross-entropy takes them: [batch, 256, length]."""
        length = tokens.shape[1]
        x = self.bytes(tokens) + self.places.weight[:length]
        return self.head(self.block(x, self.mask[:length, :length], is_causal=True)).mT


windows = held_out.unfold(0, CONTEXT + 1, CONTEXT)
val = TensorDataset(windows[:, :-1], windows[:, 1:])
trainer = dcl.Trainer(
    ByteModel,
    members=4,
    batch_size=8,
    optimizer=lambda parameters: torch.optim.AdamW(parameters, 5e-3),
    scheduler=lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS),
)
trainer.fit(Windows(), val, steps=STEPS, eval_every=100)
torch.save(trainer.average().state_dict(), "language_model.pt")

loss = F.cross_entropy(trainer.predict(val), val.tensors[1])
counts = train.bincount(minlength=256) + 1
guessing = -(counts / counts.sum()).log()[held_out].mean()
print(f"held-out loss {loss:.3f}, against {guessing:.3f} from the bytes' frequencies")

network = ByteModel().eval()
network.load_state_dict(torch.load("language_model.pt", map_location="cpu"))
torch.manual_seed(0)
written = held_out[None, :CONTEXT]
with torch.no_grad():
    for _ in range(120):
        chances = (network(written[:, -CONTEXT:])[:, :, -1] / 0.7).softmax(1)
        written = torch.cat([written, chances.multinomial(1)], 1)
print("it writes", bytes(written[0].tolist()))
