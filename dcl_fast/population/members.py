"""The members that this process trains."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor, nn

from dcl_fast.population.modes import TrainingMode
from dcl_fast.torch_internals import foreach_norm


class MemberSet:
    """A member's `row` is its position in `models`; its `index` counts over all processes."""

    def __init__(self, models: list[nn.Module], indices: range, device: torch.device) -> None:
        self.models, self.indices, self.device = models, indices, device
        self._modes = [TrainingMode(model) for model in models]
        self.initial_module_counts = [_count_modules(model) for model in models]
        with torch.inference_mode(False):
            # By row: the members that the next exchange leaves out, though they may be finite.
            self.exchange_mask = torch.zeros(len(models), dtype=torch.bool, device=device)
            # The same for the average, the ensemble and the distance.
            self.diverged_mask = torch.zeros_like(self.exchange_mask)

    def __len__(self) -> int:
        return len(self.models)

    def enter_training_mode(self) -> None:
        for mode in self._modes:
            mode.apply()

    def shares_buffers(self) -> bool:
        buffers = [buffer for model in self.models for buffer in model.buffers()]
        return len(set(buffers)) < len(buffers)

    @torch.no_grad()
    def list_finite(self) -> list[bool]:
        """Return, by row, whether the trainable parameters and running statistics are finite."""
        tensor_lists = [list_finite_tensors(model) for model in self.models]
        # The largest magnitude is NaN or Inf exactly when some value is.
        maxima = foreach_norm([tensor for tensors in tensor_lists for tensor in tensors], torch.inf)
        flags = iter(torch.stack(maxima).isfinite().tolist())
        return [False not in list(islice(flags, len(tensors))) for tensors in tensor_lists]

    def list_alive(self) -> list[bool]:
        """Return, by row, whether a member is finite and not in `diverged_mask`."""
        flags = zip(self.list_finite(), self.diverged_mask.tolist(), strict=True)
        return [is_finite and not has_diverged for is_finite, has_diverged in flags]

    def set_memory_format(self, memory_format: torch.memory_format) -> None:
        """Reallocate the trainable 4-D parameters in that format."""
        for model in self.models:
            for parameter in list_movable_tensors(model.parameters()):
                if parameter.ndim == 4 and parameter.requires_grad:
                    move_tensor(parameter, torch.empty_like(parameter, memory_format=memory_format))


def _count_modules(model: nn.Module) -> dict[str, int]:
    """Count the modules of each of torch's own classes, which a resumed run must match."""
    classes = map(type, model.modules())
    names = (cls.__name__ for cls in classes if cls.__module__.startswith("torch.nn"))
    return dict(sorted(Counter(names).items()))


def list_model_tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def list_finite_tensors(model: nn.Module) -> list[Tensor]:
    """Return the tensors that must stay finite. Others, such as attention masks, may hold Inf."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    statistics = [buffer for name, buffer in model.named_buffers() if "running_" in name]
    return [tensor for tensor in trainable + statistics if tensor.numel()]


def get_storage_address(tensor: Tensor) -> int | None:
    """Return None for a tensor without dense storage of its own."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return None
    return tensor.untyped_storage().data_ptr() if tensor.numel() else 0


def list_movable_tensors(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return the dense tensors that share storage with no other. Moving one would untie it."""
    addresses = {tensor: get_storage_address(tensor) for tensor in tensors}
    counts = Counter(addresses.values())
    return [
        tensor
        for tensor, address in addresses.items()
        if address == 0 or (address is not None and counts[address] == 1)
    ]


def move_tensor(tensor: Tensor, destination: Tensor) -> None:
    """Make a parameter or buffer use the memory of `destination`, with its current values."""
    tensor.data = destination.copy_(tensor.detach())


@contextmanager
def restore_tensors(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Undo a trial run's changes to the values, storage and gradients of `tensors`.

    The block starts without gradients, and receives copies of the original values.
    """
    originals = [(tensor, tensor.data, tensor.grad) for tensor in tensors]
    values = [data.clone() for _, data, _ in originals]
    for tensor in tensors:
        tensor.grad = None
    try:
        yield values
    finally:
        for (tensor, data, gradient), value in zip(originals, values, strict=True):
            tensor.data, tensor.grad = data.copy_(value), gradient
