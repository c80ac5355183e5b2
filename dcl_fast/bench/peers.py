"""The exchange as fast as pure PyTorch allows. Peers skip NaN masking and stochastic rounding."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from dcl_fast.exchange.portable import EPSILON
from dcl_fast.torch_internals import (
    foreach_abs,
    foreach_add_,
    foreach_addcmul_,
    foreach_div_,
    foreach_lerp_,
    foreach_norm,
    foreach_reciprocal_,
    mark_dynamic,
)

Run = Callable[[], object]
_BLOCK_VALUES = 1 << 20  # a block and its temporaries stay in a CPU's cache


def shares(magnitudes: Tensor) -> Tensor:
    weights = magnitudes.add_(EPSILON).reciprocal_()
    return weights.div_(weights.sum(0))


def loop(members: Sequence[Sequence[Tensor]], beta: float, weighting: str) -> None:
    """Tensor by tensor, as people write it."""
    for layer in zip(*members, strict=True):
        if weighting == "element":
            weights = [tensor.abs().add_(EPSILON).reciprocal_() for tensor in layer]
            consensus, total = weights[0] * layer[0], weights[0]
            for weight, tensor in zip(weights[1:], layer[1:], strict=True):
                consensus.addcmul_(weight, tensor)
                total.add_(weight)
            consensus.div_(total)
        elif weighting == "layer":
            alpha = shares(torch.stack([tensor.abs().sum() for tensor in layer])).unbind()
            consensus = layer[0] * alpha[0]
            for share, tensor in zip(alpha[1:], layer[1:], strict=True):
                consensus.addcmul_(tensor, share)
        else:
            consensus = layer[0] / len(layer)
            for tensor in layer[1:]:
                consensus.add_(tensor, alpha=1 / len(layer))
        for tensor in layer:
            tensor.lerp_(consensus, beta)


@torch.no_grad()
def loop_on_modules(models: Sequence[nn.Module], beta: float, weighting: str) -> None:
    """The loop with nothing prepared, which is what a one-shot call replaces."""
    loop([[p for p in model.parameters() if p.requires_grad] for model in models], beta, weighting)


def foreach(members: Sequence[list[Tensor]], beta: float, weighting: str) -> None:
    consensus = [torch.zeros_like(tensor) for tensor in members[0]]
    if weighting == "layer":
        norms = foreach_norm([tensor for member in members for tensor in member], 1)
        alpha = shares(torch.stack(norms).view(len(members), -1))
        for member, mine in zip(members, alpha, strict=True):
            foreach_addcmul_(consensus, member, mine.unbind())
    elif weighting == "element":
        total = [torch.zeros_like(tensor) for tensor in members[0]]
        for member in members:
            weights = foreach_abs(member)
            foreach_add_(weights, EPSILON)
            foreach_reciprocal_(weights)
            foreach_addcmul_(consensus, weights, member)
            foreach_add_(total, weights)
        foreach_div_(consensus, total)
    else:
        for member in members:
            foreach_add_(consensus, member, alpha=1 / len(members))
    for member in members:
        foreach_lerp_(member, consensus, beta)


def _flat(layers: list[list[tuple[Tensor, Tensor | None]]], beta: float, weighting: str) -> None:
    """A norm, a matrix-vector product and a lerp. Each layer is a list of [K, n] blocks, and a
    block may come with scratch memory, which makes its norm faster."""

    def norm(x: Tensor, scratch: Tensor | None) -> Tensor:
        sums: Tensor = x.norm(1, dim=1) if scratch is None else torch.abs(x, out=scratch).sum(1)
        return sums

    for blocks in layers:
        if weighting == "layer":
            norms = [norm(*block) for block in blocks]
            alpha = shares(norms[0] if len(norms) == 1 else torch.stack(norms).sum(0))
        elif weighting == "uniform":
            members = len(blocks[0][0])
            alpha = blocks[0][0].new_full((members,), 1 / members)
        for x, scratch in reversed(blocks):
            if weighting == "element":
                weights = torch.abs(x, out=scratch).add_(EPSILON).reciprocal_()
                total = weights.sum(0)
                x.lerp_(weights.mul_(x).sum(0).div_(total), beta)
            else:
                x.lerp_(alpha @ x, beta)


def _fused(x: Tensor, beta: float, weighting: str) -> None:
    """What torch.compile is given."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if weighting == "uniform":
        consensus = wide.mean(0)
    else:
        weights = 1 / (
            (wide.abs().sum(1, keepdim=True) if weighting == "layer" else wide.abs()) + EPSILON
        )
        consensus = (weights * wide).sum(0) / weights.sum(0)
    x.add_((beta * (consensus - wide)).to(x.dtype))


def compiled(
    function: Callable[..., None], layers: Sequence[Sequence[Tensor]], *settings: object
) -> Run:
    """One kernel for all layers: a graph of hundreds of layers takes minutes to compile."""
    torch.compiler.reset()
    kernel = torch.compile(function, dynamic=False)

    def alone(x: Tensor) -> Tensor:
        """A view that is not seen as one, so that the in-place write stays in place."""
        view = x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
        mark_dynamic(view, view.ndim - 1)
        return view

    arguments = [[*map(alone, tensors), *settings] for tensors in layers]
    return lambda: [kernel(*each) for each in arguments]


def block_width(flat: Tensor) -> int:
    return max(_BLOCK_VALUES // len(flat), 4096)


def graphed(run: Run) -> Run:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()

    def replay(kept: Run = run) -> None:
        """A graph holds only the addresses of the tensors that `run` holds."""
        graph.replay()

    return replay


def on_flat(
    flat: Tensor, sizes: list[int], beta: float, weighting: str, compile: bool
) -> dict[str, Run]:
    layers = [x for x in flat.split(sizes, 1) if x.numel()] if weighting == "layer" else [flat]
    peers: dict[str, Run] = {"flat": partial(_flat, [[(x, None)] for x in layers], beta, weighting)}
    if flat.is_cpu:
        width = block_width(flat)
        scratch = flat.new_empty(len(flat) * width)
        blocked: list[list[tuple[Tensor, Tensor | None]]] = [
            [(block, scratch[: block.numel()].view(block.shape)) for block in x.split(width, 1)]
            for x in layers
        ]
        peers["flat, blocked"] = partial(_flat, blocked, beta, weighting)
        if weighting != "layer":
            layers = list(flat.split(width, 1))
    if compile:
        peers["compile"] = compiled(_fused, [[x] for x in layers], beta, weighting)
    return peers
