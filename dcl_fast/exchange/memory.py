"""What must be true of tensors before the kernel is given their addresses."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import add, attrgetter, le

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


@lru_cache(maxsize=4096)
def is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether the values fill one block of memory, in any order of dimensions."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True


def extent(tensor: Tensor) -> int:
    """Bytes from the first value to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def unusable(tensor: Tensor) -> str | None:
    """Why a tensor's values cannot be exchanged in place, if they cannot."""
    kind = type(tensor)
    if kind is not torch.nn.Parameter and kind is not Tensor:
        if not isinstance(tensor, Tensor):
            return f"is a {kind.__name__}, not a tensor"
        if is_lazy(tensor):
            return "is lazy and has no values yet; run one forward pass first"
        if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return f"is a {kind.__name__}, whose values are not plain memory"
    if tensor.dtype not in DTYPES:
        return f"is {tensor.dtype}; float32, float64, bfloat16 and float16 can be exchanged"
    if tensor.is_meta:
        return "is on the meta device and has no values"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return f"is not a dense tensor ({'nested' if tensor.is_nested else tensor.layout})"
    if tensor.is_neg():
        return "is a lazily negated view; call resolve_neg()"
    if length := extent(tensor):
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
        if not address or address + length > storage.data_ptr() + storage.nbytes():
            return "has lost its storage (it was freed or resized)"
        if address % tensor.itemsize:
            return f"is at an address that is not a multiple of {tensor.itemsize} bytes"
    return None


def same_values(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are one set of values, as a weight and its transpose are."""
    if (a.data_ptr(), a.dtype, a.numel()) != (b.data_ptr(), b.dtype, b.numel()):
        return False
    layouts = (a.shape, a.stride()), (b.shape, b.stride())
    return layouts[0] == layouts[1] or all(is_dense(*layout) for layout in layouts)


def check_disjoint(tensors: Sequence[Tensor], describe: Callable[[int], str]) -> None:
    """Raises if any value has two owners, which would be blended twice and by two threads."""
    starts = list(map(Tensor.data_ptr, tensors))
    if all(map(Tensor.is_contiguous, tensors)):  # the usual case, with no loop in Python
        ends = sorted(map(add, starts, map(attrgetter("nbytes"), tensors)))
        if all(map(le, ends, sorted(starts)[1:])):
            return
    reach = 0
    cluster: list[int] = []  # tensors whose address ranges chain together
    for i in sorted(range(len(tensors)), key=starts.__getitem__):
        if length := extent(tensors[i]):
            if starts[i] >= reach:
                _check_cluster(tensors, cluster, describe)
                cluster = []
            cluster.append(i)
            reach = max(reach, starts[i] + length)
    _check_cluster(tensors, cluster, describe)


def _check_cluster(
    tensors: Sequence[Tensor], cluster: list[int], describe: Callable[[int], str]
) -> None:
    if len(cluster) == 1 and tensors[cluster[0]].is_contiguous():
        return
    if all(is_dense(tensors[i].shape, tensors[i].stride()) for i in cluster):
        if len(cluster) > 1:
            raise ValueError(f"{describe(cluster[0])} and {describe(cluster[1])} overlap in memory")
        return
    # Strided views can interleave without touching, so mark the owner of every value.
    unit = min(tensors[i].itemsize for i in cluster)
    origin = tensors[cluster[0]].data_ptr()
    length = max(tensors[i].data_ptr() + extent(tensors[i]) for i in cluster) - origin
    owners = torch.full((length // unit,), -1, dtype=torch.int32, device="cpu")
    for i in cluster:
        tensor, width = tensors[i], tensors[i].itemsize // unit
        start = (tensor.data_ptr() - origin) // unit
        strides = [stride * width for stride in tensor.stride()]
        mine = owners.as_strided((*tensor.shape, width), (*strides, 1), start)
        if (other := int(mine.max())) >= 0:
            raise ValueError(f"{describe(other)} and {describe(i)} overlap in memory")
        mine.fill_(i)
        if (owners[start : start + extent(tensor) // unit] == i).sum() < mine.numel():
            raise ValueError(f"{describe(i)} overlaps itself, as an expanded tensor does")
