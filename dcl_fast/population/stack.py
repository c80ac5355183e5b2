"""The members' tensors as [K, ...] stacks, of which their parameters and buffers become rows."""

from collections.abc import Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from dcl_fast.population.members import list_finite_tensors, list_model_tensors, move_tensor
from dcl_fast.torch_internals import count_storage_references


def create_empty_stack(template: Tensor, row_count: int) -> Tensor:
    """Return [row_count, ...], with each row in the memory order of `template`."""
    strides = torch.empty_like(template, device="meta").stride()
    return template.new_empty_strided((row_count, *template.shape), (template.numel(), *strides))


def split_rows(stack: Tensor) -> list[Tensor]:
    """Give each row a slice of the storage, so that checkpoint code sees unrelated tensors."""
    storage, row_bytes = stack.untyped_storage(), stack[0].nbytes
    shape, strides = stack.shape[1:], stack.stride()[1:]
    return [
        stack.new_empty(0).set_(storage[row * row_bytes : (row + 1) * row_bytes], 0, shape, strides)
        for row in range(len(stack))
    ]


def compute_row_norms(stacks: Sequence[Tensor], order: float = 2) -> Tensor:
    """Return [stacks, rows]."""
    norms = [
        torch.linalg.vector_norm(stack[..., None], order, dim=list(range(1, stack.ndim + 1)))
        for stack in stacks
    ]
    return torch.stack(norms)


def list_private_tensors(models: Sequence[nn.Module]) -> list[list[Tensor]]:
    """Return each model's parameters and buffers, without those that all models share."""
    tensor_lists = [list_model_tensors(model) for model in models]
    shared = set(tensor_lists[0]).intersection(*tensor_lists[1:]) if len(models) > 1 else set()
    return [[tensor for tensor in tensors if tensor not in shared] for tensors in tensor_lists]


class TensorStack:
    """`tensors[position][row]` is the memory of `member_tensors[row][position]`.

    The members must have matching tensors, of which no two share storage.
    """

    def __init__(self, models: Sequence[nn.Module], member_tensors: list[list[Tensor]]) -> None:
        self.member_tensors = member_tensors
        first_tensors = member_tensors[0]
        self.tensors = [create_empty_stack(t.detach(), len(models)) for t in first_tensors]
        self._rows = [split_rows(stack) for stack in self.tensors]
        for tensor, row in self._pair_with_rows():
            move_tensor(tensor, row)
        self._positions = {tensor: position for position, tensor in enumerate(first_tensors)}
        self._finite_tensors = list_finite_tensors(models[0])
        self._flat_tensors = list(chain.from_iterable(member_tensors))
        self._layouts = self._read_layouts()

    def get_stack(self, tensor: Tensor) -> Tensor | None:
        """Return the stack of one of the first member's tensors, if it has one."""
        position = self._positions.get(tensor)
        return None if position is None else self.tensors[position]

    def list_finite(self) -> list[bool]:
        """Equals `MemberSet.list_finite`, with a number of launches that does not depend on K."""
        stacks = [stack for t in self._finite_tensors if (stack := self.get_stack(t)) is not None]
        return list(compute_row_norms(stacks, torch.inf).isfinite().all(0).tolist())

    def reclaim_tensors(self) -> bool:
        """Move back into its row each tensor whose `.data` has been assigned.

        Return False if that could be observed: the new tensor has another layout, or user code
        holds a view of the new or the old memory.
        """
        if self._read_layouts() == self._layouts:
            return True
        for tensor, row in self._pair_with_rows():
            if _describe_layout(tensor) == _describe_layout(row):
                continue
            has_same_type = (tensor.dtype, tensor.device) == (row.dtype, row.device)
            if not has_same_type or (tensor.shape, tensor.stride()) != (row.shape, row.stride()):
                return False
            if count_storage_references(tensor) > 1 or count_storage_references(row) > 1:
                return False
            move_tensor(tensor, row)
        return True

    def close(self) -> None:
        """Give each tensor memory of its own again, unless user code holds a view of its row."""
        for tensor, row in self._pair_with_rows():
            if tensor.data_ptr() == row.data_ptr() and count_storage_references(row) <= 2:
                move_tensor(tensor, torch.empty_like(tensor))

    def _pair_with_rows(self) -> Iterator[tuple[Tensor, Tensor]]:
        by_position = zip(*self.member_tensors, strict=True)
        for tensors, rows in zip(by_position, self._rows, strict=True):
            yield from zip(tensors, rows, strict=True)

    def _read_layouts(self) -> list[object]:
        tensors = self._flat_tensors
        return [*map(Tensor.data_ptr, tensors), *map(Tensor.stride, tensors)]


def _describe_layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.stride()
