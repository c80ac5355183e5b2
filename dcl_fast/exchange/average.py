"""One network from many: the mean of their weights, with buffers that fit it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from dcl_fast.distributed import DistributedContext
from dcl_fast.exchange.copies import named_modules, plain_copy
from dcl_fast.exchange.mean import Mean, Tensors
from dcl_fast.torch_internals import (
    NormBase,
    get_buffer_table,
    get_forward_pre_hooks,
    get_parameter_table,
)

Feed = Callable[[nn.Module], Iterator[Any]]  # runs a network on some data, yielding for each batch
_STATISTICS = "running_mean", "running_var"
_POWER_STEPS = 100
_SETTLING_BATCHES = 100  # after which running statistics have forgotten their start


def norm_layers(model: nn.Module) -> dict[str, Any]:
    """Those that keep running statistics, as BatchNorm does."""
    return {
        prefix: module
        for prefix, module in named_modules(model).items()
        if all(isinstance(getattr(module, name, None), Tensor) for name in _STATISTICS)
    }


def _tensors(
    modules: Mapping[str, nn.Module], get_table: Callable[[nn.Module], Any]
) -> dict[str, Tensor]:
    return {
        prefix + name: tensor
        for prefix, module in modules.items()
        for name, tensor in get_table(module).items()
        if tensor is not None
    }


def _derived(modules: Mapping[str, nn.Module]) -> set[str]:
    """Buffers that obey a constraint, such as unit vectors, which their mean would not."""
    lists = tuple(prefix for prefix, m in modules.items() if isinstance(m, ParametrizationList))
    return {name for name in _tensors(modules, get_buffer_table) if name.startswith(lists)} | {
        f"{prefix}{hook.name}_{side}"
        for prefix, module in modules.items()
        for hook in get_forward_pre_hooks(module).values()
        if isinstance(hook, SpectralNorm)
        for side in "uv"
    }


def _derive_again(model: nn.Module, steps: int) -> None:
    """Brings spectral norm's vectors, and weights that hooks compute, up to the new parameters."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # cuDNN wants them in one block, which a copy is not
        parts = module if isinstance(module, ParametrizationList) else ()
        for part in (each for each in parts if type(each).__name__ == "_SpectralNorm"):
            part.train()  # each use then takes a step of the power method
            for _ in range(steps):
                module()
            part.eval()
        for hook in get_forward_pre_hooks(module).values():
            for _ in range(steps * isinstance(hook, SpectralNorm)):
                hook.compute_weight(module, do_power_iteration=True)
            if isinstance(hook, SpectralNorm | WeightNorm | BasePruningMethod):
                hook(module, None)


def _refit(model: nn.Module, layers: Sequence[Any], feed: Feed, ranks: DistributedContext) -> None:
    """The rest of the network is in eval mode, so that the statistics are those of its use."""
    seen = dict.fromkeys(layers, 0)
    momenta = {layer: layer.momentum for layer in layers if isinstance(layer, NormBase)}
    own = {buffer for layer in layers for buffer in layer.buffers(recurse=False)}
    others = [(buffer, buffer.clone()) for buffer in model.buffers() if buffer not in own]

    def weigh(layer: Any, arguments: Any, keywords: Any) -> None:
        """Each batch counts by its values. One value a channel has no variance, and is skipped."""
        count = (*arguments, *keywords.values())[0].numel() // layer.num_features
        layer.training = count > 1
        if layer.training and not seen[layer]:
            layer.reset_running_stats()
        seen[layer] += count * layer.training
        layer.momentum = count / max(1, seen[layer])

    def run() -> int:
        total = count = sum(1 for _ in feed(model))
        while len(momenta) < len(layers) and count and total < _SETTLING_BATCHES:
            total += (count := sum(1 for _ in feed(model)))
        seen.update({layer: total for layer in layers if layer not in momenta})
        return sum(seen.values())

    hooks = [layer.register_forward_pre_hook(weigh, with_kwargs=True) for layer in momenta]
    for layer in layers:
        layer.training = layer not in momenta
    if not any(ranks.all_gather(run)):
        raise ValueError("the data gave no batch of two or more samples to refit BatchNorm on")
    for hook in hooks:
        hook.remove()
    for layer, momentum in momenta.items():
        layer.momentum = momentum
    for buffer, value in others:
        buffer.data = value
    model.eval()
    if (group := ranks.group) is not None:
        totals = map(sum, zip(*ranks.all_gather(lambda: list(seen.values())), strict=True))
        for layer, total in zip(layers, totals, strict=True):
            for name in _STATISTICS if total else ():
                dist.all_reduce(getattr(layer, name).mul_(seen[layer] / total), group=group)
            if total and layer in momenta:
                dist.all_reduce(layer.num_batches_tracked.mul_(seen[layer] > 0), group=group)


def _batches_seen(layer: Any) -> int:
    return int(getattr(layer, "num_batches_tracked", None) or 0)


def _is_frozen(layer: Any, in_training: bool, count: int) -> bool:
    """For a layer whose statistics are equal in all `count` members."""
    if not isinstance(layer, NormBase):
        return True
    # Of a network that is wholly in eval mode, only the statistics themselves can tell.
    fitted = count > 1 and layer.running_var is not None and bool((layer.running_var != 1).any())
    return not (layer.training and layer.track_running_stats) and (in_training or fitted)


@torch.no_grad()
def average_modules(
    models: Sequence[nn.Module],
    feed: Feed | None,
    group: Any,
    borrow: bool = False,
    keep: float = 0,
    excluded: Sequence[bool] = (),
) -> nn.Module:
    """With `borrow`, the parameters that the members share are not copied. Refitted statistics
    `keep` that share of the members' own, in layers that have had time to settle.
    `excluded` flags members to leave out, besides those that are not finite."""
    trees = [named_modules(model) for model in models]
    buffers = [_tensors(tree, get_buffer_table) for tree in trees]
    members = [
        _tensors(tree, get_parameter_table) | own for tree, own in zip(trees, buffers, strict=True)
    ]
    mean = Mean(members, {name for own in buffers for name in own}, group, excluded)
    tree = trees[mean.first]
    common = {
        name: tensor
        for name, tensor in _tensors(tree, get_parameter_table).items()
        if len(members) > 1 and group is None and all(own.get(name) is tensor for own in members)
    }
    copies: list[nn.Module] = []
    mean.ranks.all_gather(
        lambda: copies.append(plain_copy(tree[""], common.values() if borrow else ()))
    )
    modules, derived = named_modules(model := copies[0]), _derived(tree)
    differs: dict[str, Tensor] = {}
    targets = _tensors(modules, get_parameter_table) | _tensors(modules, get_buffer_table)
    for name in mean.names:
        if name in derived:
            targets[name].copy_(mean.first_of(name))
        elif name not in common:
            value, differs[name] = mean.of(name)
            targets[name].data = torch.empty_like(targets[name]).copy_(value)
    model.eval()  # only now: some layers, such as LoRA's, merge their weights in it
    apart = any(differs.values())
    _derive_again(model, _POWER_STEPS * apart)

    stale = [
        modules[prefix]
        for prefix, layer in norm_layers(tree[""]).items()
        if any(differs.get(prefix + name) for name in _STATISTICS)
        or not _is_frozen(layer, tree[""].training, mean.count)
    ]
    if stale and feed:
        settled = (m for m in stale if keep and _batches_seen(m) >= _SETTLING_BATCHES)
        own = [(m, name, getattr(m, name).clone()) for m in settled for name in _STATISTICS]
        _refit(model, stale, feed, mean.ranks)
        for layer, name, value in own:
            getattr(layer, name).lerp_(value, keep)
    elif stale and apart:
        raise ValueError(
            f"the members' {type(stale[0]).__name__} statistics do not fit their average; pass "
            "training inputs as data=, to refit them"
        )
    return model


@torch.no_grad()
def average_mappings(members: Iterable[Tensors], group: Any) -> dict[str, Any]:
    """Whatever is no tensor, such as a module's extra state, is the first member's."""
    members = list(members)
    mean = Mean([{n: t for n, t in m.items() if isinstance(t, Tensor)} for m in members], (), group)
    result = dict(members[mean.first])
    for name in mean.names:
        result[name], differs = mean.of(name)
        last = name.rpartition(".")[2]
        is_vector = last == "_u" or (last.endswith("_u") and f"{name[:-2]}_orig" in result)
        if (last in _STATISTICS or is_vector) and differs:
            raise ValueError(
                f"'{name}' has to be fitted to the average, which takes the network; load the "
                "members into modules, and average those"
            )
    return result
