"""A copy of a member as an ordinary network: unwrapped, and with no tie to the original."""

import copy
import inspect
from collections.abc import Iterable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from dcl_fast.exchange.wrappers import unwrapped
from dcl_fast.torch_internals import get_submodule_table


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """By the prefix that their tensors' names have once all wrappers are gone."""
    found: dict[nn.Module, str] = {}

    def visit(module: nn.Module, prefix: str) -> None:
        if (module := unwrapped(module)) not in found:
            found[module] = prefix
            for name, child in module.named_children():
                visit(child, f"{prefix}{name}.")

    visit(model, "")
    return {prefix: module for module, prefix in found.items()}


def _attributes(modules: Iterable[nn.Module]) -> Iterator[Any]:
    """Those in lists and dicts too, such as hooks."""
    for module in modules:
        for value in vars(module).values():
            inner = value.values() if isinstance(value, dict) else value
            yield from inner if isinstance(value, dict | list | tuple) else [value]


def _rebound(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    """deepcopy passes functions on as they are, so `lambda x: self.norm(x)` would go on running
    the member. This one's closure holds the copies."""

    def cell(old: CellType) -> CellType:
        held = old.cell_contents if old != CellType() else None
        if isinstance(held, MethodType) and id(held.__self__) in memo:
            return CellType(MethodType(held.__func__, memo[id(held.__self__)]))
        ours = isinstance(held, nn.Module | Tensor) and id(held) in memo
        return CellType(memo[id(held)]) if ours else old

    cells = tuple(map(cell, function.__closure__ or ()))
    if all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True)):
        return function
    new = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def plain_copy(model: nn.Module, shared: Iterable[Tensor] = ()) -> nn.Module:
    """The `shared` tensors are not copied."""
    modules = list(named_modules(model).values())
    memo: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    for value in _attributes(modules):
        if isinstance(value, Tensor) and not value.is_leaf:  # which deepcopy refuses
            memo[id(value)] = value.detach().clone()
    try:
        result = copy.deepcopy(modules[0], memo)
    except Exception as error:
        raise TypeError(
            f"the average is made from a copy of a member, which failed: {error}"
        ) from error

    def own(value: Any) -> Any:
        if not isinstance(value, FunctionType):
            return value
        if hasattr(value, "_torchdynamo_orig_callable"):  # self.forward = torch.compile(...)
            return own(copy.deepcopy(inspect.unwrap(value), memo))
        return _rebound(value, memo)

    for module in named_modules(result).values():
        for name, child in list(get_submodule_table(module).items()):
            if child is not None and (inner := unwrapped(child)) is not child:
                get_submodule_table(module)[name] = inner
        for name, value in vars(module).items():
            vars(module)[name] = own(value)
            if name.endswith("_hooks") and isinstance(value, dict):
                value.update({key: own(hook) for key, hook in value.items()})
    return result
