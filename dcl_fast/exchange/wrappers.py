"""Modules that only hold a model, such as torch.compile's and DDP."""

from functools import cache

from torch import nn

# By class name, so that none need be imported: the child that holds the model, if it is whole.
CHILDREN = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FSDPModule": None,
    "FullyShardedDataParallel": None,
}


@cache
def wrapper_of(kind: type) -> str | None:
    return next((base.__name__ for base in kind.__mro__ if base.__name__ in CHILDREN), None)


def unwrapped(module: nn.Module) -> nn.Module:
    while wrapper := wrapper_of(type(module)):  # type: ignore[arg-type]
        if not (child := CHILDREN[wrapper]):
            raise TypeError("a member is sharded by FSDP; sharded members cannot be averaged")
        module = getattr(module, child)
    return module
