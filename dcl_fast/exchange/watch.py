"""The test, at every exchange, of whether a plan still describes the user's objects."""

from collections.abc import Callable, Iterable
from operator import attrgetter, is_

from torch import Tensor, nn

from dcl_fast import _C
from dcl_fast.torch_internals import (
    DLPACK_EXCHANGE_API,
    MODULE_TABLE_ATTRIBUTES,
    get_tensor_impl_address,
)

_TRAINABLE = (attrgetter("requires_grad"),)
_MEMORY = (Tensor.data_ptr, attrgetter("shape"), Tensor.stride, attrgetter("dtype"), *_TRAINABLE)


class Watch:
    """Add a module after the one that holds it. The first tensors are those that are written."""

    def __init__(self, members: Callable[[], Iterable[object]] = tuple) -> None:
        self._native = _C.Watch(MODULE_TABLE_ATTRIBUTES, DLPACK_EXCHANGE_API)
        self._describes = self._native.can_describe
        self._lists = [(members, list(members()))]
        self._owned: list[object] = []
        self.can_let_go = True  # all is reached through modules, with no Python code on the way

    def items(self, read: Callable[[], Iterable[object]]) -> None:
        """Which objects `read` gives."""
        self._lists.append((read, list(read())))
        self.can_let_go = False

    def module(self, module: nn.Module) -> None:
        """Which parameters and children it has."""
        self._owned.append(module)
        if all(isinstance(vars(module).get(name), dict) for name in MODULE_TABLE_ATTRIBUTES):
            self._native.add_module(module)
        else:  # TorchScript
            for name in MODULE_TABLE_ATTRIBUTES:
                self.items(getattr(module, name).values)

    def tensor(self, tensor: Tensor, memory: bool = True) -> None:
        """Whether it is trainable, and with `memory` where its values lie."""
        plain = type(tensor) in (nn.Parameter, Tensor)
        described = memory and plain and self._describes and (tensor.is_cpu or tensor.is_cuda)
        getters = _MEMORY if memory and not described else _TRAINABLE
        self._native.add_tensor(tensor, getters, described, get_tensor_impl_address(tensor))
        self._owned.append(tensor)
        self.can_let_go &= plain

    def let_go(self) -> None:
        """It then keeps nothing alive. Before each test, the caller must hold the same members."""
        self._lists, self._owned = [], []

    def unchanged(self) -> bool:
        for read, before in self._lists:
            now = list(read())
            if len(now) != len(before) or not all(map(is_, now, before)):
                return False
        return self._native.unchanged()

    def tensors(self, count: int) -> list[Tensor] | None:
        """The first `count`, if nothing has changed."""
        return self._native.tensors(count) if self.unchanged() else None
