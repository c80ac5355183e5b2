"""How far apart the members are."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from dcl_fast.exchange.batches import batches
from dcl_fast.exchange.layout import Layout, Part, real_dtype


@torch.no_grad()
def distance(
    layout: Layout,
    parts: Sequence[Part],
    most_members: int,
    add_up: Callable[[Tensor], Tensor] | None,
    excluded: Tensor | None,
) -> float:
    """The members' root-mean-square distance from their plain mean, over their own size.

    Across processes, `add_up` sums a tensor over them, and `most_members` is the most that one has.
    Members that are not finite, or are set in the bool mask `excluded`, are left out.
    """
    device = layout.device
    wide = torch.float32 if device.type == "mps" else torch.float64
    cut = [(part, batches(part, device, most_members)) for part in parts]

    def pieces() -> Iterator[Tensor]:
        for part, its_batches in cut:
            part.stage()
            yield from (batch.read(real_dtype(part.dtype)) for batch in its_batches)

    sizes = torch.zeros(layout.members, dtype=wide, device=device)
    for x in pieces():
        sizes += x.square().sum((0, 2))
    if excluded is not None:
        sizes.masked_fill_(excluded.to(device), torch.nan)
    alive = sizes.isfinite().nonzero()[:, 0]
    totals = torch.stack([sizes[alive].sum(), sizes.new_tensor(len(alive))])
    size, count = (add_up(totals) if add_up else totals).tolist()
    if not size:
        return 0.0 if count else float("nan")

    apart = torch.zeros((), dtype=wide, device=device)
    for x in pieces():
        x = x if len(alive) == layout.members else x[:, alive]
        # Differences from one member, so that equal members are at exactly 0.
        origin = add_up(x.sum(1, keepdim=True)) / count if add_up else x[:, :1]
        gaps = x - origin
        if not add_up:
            gaps -= gaps.mean(1, keepdim=True)
        apart += gaps.square_().sum()
    return float(((add_up(apart) if add_up else apart) / size).sqrt())
