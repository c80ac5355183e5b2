"""What the callbacks share: the members inside a framework's one model, and their Communicator."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from dcl_fast.exchange.communicator import Communicator
from dcl_fast.exchange.members import Member

Where = str | Callable[[Any], Iterable[Member]]
DISTANCE = "dcl_distance"  # its name in the frameworks' logs


def find_members(model: nn.Module, where: Where) -> Iterable[Member]:
    """`where` is the dotted name of a ModuleList or ModuleDict, or a function of the model."""
    if callable(where):
        return where(model)
    lists = nn.ModuleList | nn.ModuleDict
    holders = {name: module for name, module in model.named_modules() if isinstance(module, lists)}
    holder = holders.get(where, holders.get(f"_orig_mod.{where}"))  # as torch.compile names it
    if holder is None:
        raise ValueError(
            f"{type(model).__name__} has no ModuleList or ModuleDict named '{where}'; it has "
            f"{list(holders)[:5] or 'none'}"
        )
    return holder if isinstance(holder, nn.ModuleList) else list(holder.children())


def remade(
    earlier: Communicator | None, members: Iterable[Member], options: dict[str, Any]
) -> Communicator:
    """A Communicator for another fit, which keeps whatever was set on the `earlier` one."""
    return Communicator(members, **options | (earlier.blend_options() if earlier else {}))


def refuse_sharding(name: str) -> None:
    raise ValueError(
        f"{name} keeps its own shards or copies of the weights, so an exchange would be lost; "
        "train on one device or with DDP"
    )
