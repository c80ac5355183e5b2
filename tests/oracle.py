"""The exchange as the method defines it, in float64 and with no care for speed."""

import torch

EPSILON = 1e-18


def _arithmetic(x):
    return torch.finfo(torch.float64 if x.dtype == torch.float64 else torch.float32)


def shares(x, weighting):
    """Alpha for one layer, [K, n] or [K, 1], and which values take part."""
    size = x.double().abs()
    if weighting in ("layer", "uniform by layer"):
        size = size.sum(1, keepdim=True)
    finite = size <= _arithmetic(x).max
    weights = torch.ones_like(size) if "uniform" in weighting else 1 / (size + EPSILON)
    weights = torch.where(finite, weights, 0)
    return (weights / weights.sum(0)).nan_to_num(0), finite.expand_as(x)


def _layer(x, weighting):
    """A layer's consensus, the rounding error allowed in it, and which values take part."""
    real, (alpha, finite) = _arithmetic(x), shares(x, weighting)
    clean = torch.where(finite, x.double(), 0)
    terms = alpha * clean
    # The sum runs over differences from the heaviest member, so that member's size counts too.
    heaviest = torch.where(alpha == alpha.amax(0), clean.abs(), 0).amax(0)
    # Terms below the smallest subnormal times the heaviest member's magnitude underflow.
    magnitude = (
        torch.where(finite.all(1), clean.abs().sum(1), real.max).min()
        if weighting == "layer"
        else 1
    )
    underflow = real.tiny * real.eps * len(x) * max(1, float(magnitude))
    roundings = 8 + 2 * len(x) ** 0.5
    allowed = roundings * (real.eps * terms.abs().sum(0) + real.eps * heaviest + underflow)
    return torch.where(finite.any(0), terms.sum(0), torch.nan), allowed, finite


def _layers(flat, sizes, weighting):
    found = [_layer(x, weighting) for x in flat.cpu().split(list(sizes), 1)]
    return [torch.cat(parts, -1) for parts in zip(*found, strict=True)]


def _column(beta):
    return torch.tensor(beta, dtype=torch.float64).view(-1, 1)


def exchange(flat, sizes, beta=0.1, weighting="layer"):
    consensus, _, finite = _layers(flat, sizes, weighting)
    x, beta = flat.cpu().double(), _column(beta)
    return torch.where(finite, (1 - beta) * x + beta * consensus, x)


def alpha(flat, sizes):
    return torch.stack([shares(x, "layer")[0][:, 0] for x in flat.cpu().split(list(sizes), 1)])


def distance(flat):
    x = flat.cpu().double()
    return float((x - x.mean(0)).norm() / x.norm())


def bits(tensor):
    return (
        tensor.detach()
        .cpu()
        .reshape(-1)
        .clone(memory_format=torch.contiguous_format)
        .view(torch.uint8)
    )


def _assert_within(actual, expected, allowed):
    if actual.itemsize == 2:  # stochastic rounding takes either neighbour
        stored = torch.finfo(actual.dtype)
        allowed = allowed + stored.eps * expected.abs().clamp(min=stored.tiny)
    error = (actual.double() - expected).abs()
    assert (error <= allowed).all(), f"off by {(error / allowed).max():.3g} times the allowed error"


def assert_exchanged(before, after, sizes, beta=0.1, weighting="layer"):
    """Finite values are right to rounding, and diverged ones keep their bits, as at beta 0."""
    before, after, beta = before.cpu(), after.detach().cpu(), _column(beta)
    consensus, allowed, finite = _layers(before, sizes, weighting)
    finite = finite & (beta > 0)
    assert torch.equal(bits(after[~finite]), bits(before[~finite]))
    x, real = before.double(), _arithmetic(before)
    allowed = beta * allowed + 4 * real.eps * (x.abs() + real.tiny)
    _assert_within(after[finite], ((1 - beta) * x + beta * consensus)[finite], allowed[finite])


def gain(previous, x, consensus, usual=0.0):
    """For one layer's members that have not diverged. `usual` is a squared length."""
    moves = (x.double() - previous).square().sum(1)
    others = moves.sort().values[:-1].mean() if len(x) > 1 else moves[0]
    found = (moves.mean() / (consensus - previous).square().sum()).sqrt()
    stepped = moves.max() <= 100 * (usual or others)
    return float(found) if stepped and 1 < found <= 1024 else 1.0


def assert_extrapolated(previous, before, after, sizes, weighting="layer", usual=None):
    """Members that have not diverged in a layer all take previous + gain * (consensus - previous).
    Returns those common weights; they stay `previous` where all have diverged."""
    real, common = _arithmetic(before), []
    by_layer = (t.detach().cpu().split(list(sizes), -1) for t in (previous, before, after))
    for layer, (start, x, found) in enumerate(zip(*by_layer, strict=True)):
        consensus, allowed, finite = _layer(
            x, "layer" if weighting == "layer" else "uniform by layer"
        )
        assert torch.equal(bits(found[~finite]), bits(x[~finite]))
        if not finite.any():
            common.append(start)
            continue
        x, found, start = x[finite[:, 0]], found[finite[:, 0]], start.double()
        assert (found == found[0]).all()
        common.append(found[0])
        stretch = gain(start, x, consensus, usual[layer] if usual else 0) - 1
        if stretch:
            move = consensus - start
            # The consensus's rounding is stretched with it, and also reaches the gain.
            of_gain = allowed.norm() / move.norm() + (64 + 2 * len(x)) * real.eps
            # The CPU kernel may take the gain from the plain mean, if that is provably this close.
            of_plain = abs((x.double().mean(0) - start).norm() / move.norm() - 1)
            of_gain += min(of_plain, 2**-46 if x.dtype == torch.float64 else 2**-10)
            allowed = (1 + stretch) * (allowed + of_gain * move.abs())
            consensus = consensus + stretch * move
        _assert_within(found[0], consensus, allowed)
    return torch.cat(common)


def assert_consensus(flat, found, sizes, weighting="layer"):
    consensus, allowed, finite = _layers(flat, sizes, weighting)
    found, some = found.cpu(), finite.any(0)
    assert found[~some].isnan().all()
    _assert_within(found[some], consensus[some], allowed[some])


def assert_alpha(flat, found, sizes):
    real = _arithmetic(flat)
    torch.testing.assert_close(
        found.cpu().double(), alpha(flat, sizes), rtol=32 * real.eps, atol=real.tiny
    )
