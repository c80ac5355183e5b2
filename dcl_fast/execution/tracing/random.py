"""Random operators as pure functions of a seed for the member and the step.

Members can then draw in one batched operator or in a CUDA graph, with no generator, and get the
same numbers however they are grouped.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dcl_fast.execution.errors import UnsupportedScheduleError
from dcl_fast.torch_internals import TorchDispatchMode, disable_dispatch_modes, get_schema

_FIRST_DRAW_SEED = 0x5EED << 40


class StatelessRandomMode(TorchDispatchMode):
    """`seed` is an int32 scalar. This reseeds torch's CPU generator, so fork that first."""

    def __init__(self, seed: Tensor) -> None:
        super().__init__()
        self._seed, self._draw_count = seed, 0
        torch.default_generator.manual_seed(_FIRST_DRAW_SEED)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        arguments = {a.name: a.default_value for a in get_schema(func).arguments}
        arguments |= dict(zip(arguments, args, strict=False)) | kwargs
        is_disabled = arguments.get("train") is False or arguments.get("training") is False
        if is_disabled or arguments.get("dropout_p") == 0:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        template: Any = arguments.get("self", arguments.get("input"))
        if name == "native_dropout":
            keep_probability = 1 - arguments["p"]
            mask = self._draw_bernoulli(template.shape, keep_probability)
            return template * mask * (1 / keep_probability if keep_probability > 0 else 0), mask
        if name.endswith("_"):
            dtype, device = template.dtype, template.device
        elif template is not None:
            dtype, device = kwargs.get("dtype") or template.dtype, template.device
        else:
            is_integer = name in ("randint", "randperm")
            dtype = kwargs.get("dtype") or (
                torch.int64 if is_integer else torch.get_default_dtype()
            )
            device = arguments.get("device")
        values = self._draw(name, arguments, template, dtype)
        return template.copy_(values) if name.endswith("_") else values.to(device, dtype)

    def _draw(
        self, name: str, arguments: dict[str, Any], template: Any, dtype: torch.dtype
    ) -> Tensor:
        shape: Any = arguments.get("size") if template is None else template.shape
        if not arguments.get("generator") and "out" not in arguments and not dtype.is_complex:
            match name.removesuffix("_like").removesuffix("_"):
                case "bernoulli":
                    return self._draw_bernoulli(shape, arguments.get("p", template))
                case "rand":
                    return self._draw_unit_interval(shape, dtype)
                case "uniform":
                    low, high = float(arguments["from"]), float(arguments["to"])
                    return low + (high - low) * self._draw_unit_interval(shape, dtype)
                case "randn":
                    return self._draw_normal(shape)
                case "normal" if "self" in arguments or "size" in arguments:
                    return self._draw_normal(shape).mul(arguments["std"]).add(arguments["mean"])
                case "randint":
                    return self._draw_integers(shape, arguments.get("low", 0), arguments["high"])
                case "randperm":
                    return self._draw_bits([arguments["n"]]).argsort()
        raise UnsupportedScheduleError(f"cannot trace this call of the random operator {name}")

    def _draw_bits(self, shape: Sequence[int]) -> Tensor:
        """Return `multipliers * seed + offsets` in int32, with both constants drawn per element.

        An element is independent of the others, and of itself under any other seed.
        """
        # The generator's seed counts the draws, because activation checkpointing rewinds it.
        draw_seed = torch.initial_seed()
        if not 0 <= draw_seed - _FIRST_DRAW_SEED <= self._draw_count:
            raise UnsupportedScheduleError("the step seeds torch's generator")
        torch.default_generator.manual_seed(draw_seed + 1)
        self._draw_count += 1
        with disable_dispatch_modes():
            generator = torch.Generator().manual_seed(draw_seed)
            constants = torch.randint(
                -(2**31), 2**31, (2, *shape), generator=generator, dtype=torch.int32
            )
            multipliers, offsets = constants.to(self._seed.device).unbind()
        return torch.addcmul(offsets, multipliers, self._seed)

    def _draw_bernoulli(self, shape: Sequence[int], probability: Any) -> Tensor:
        if isinstance(probability, Tensor):
            return self._draw_open_interval(shape) < probability
        return self._draw_bits(shape) <= max(round(probability * 2**32) - 1, 0) - 2**31

    def _draw_open_interval(self, shape: Sequence[int]) -> Tensor:
        """Return float32 values that are never 0 or 1."""
        return (self._draw_bits(shape) >> 9).float().add_(2**22 + 0.5).mul_(2**-23)

    def _draw_unit_interval(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return values that are still below 1 after rounding to `dtype`."""
        values = self._draw_open_interval(shape)
        if dtype.itemsize >= 4:
            return values
        level_count = 2 / torch.finfo(dtype).eps
        return values.mul_(level_count).floor_().div_(level_count)

    def _draw_normal(self, shape: Sequence[int]) -> Tensor:
        return (2 * self._draw_open_interval(shape) - 1).erfinv().mul_(math.sqrt(2))

    def _draw_integers(self, shape: Sequence[int], low: int, high: int) -> Tensor:
        if high - low > 2**24:
            raise UnsupportedScheduleError(f"cannot trace randint({low}, {high}): range over 2**24")
        return ((self._draw_bits(shape).long() + 2**31) * (high - low) >> 32) + low
