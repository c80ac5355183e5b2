"""A Layout made ready to run: its kernels, their memory, and the stream that they last ran on."""

import warnings
from collections.abc import Collection, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from dcl_fast._C import Action
from dcl_fast.distributed import MemberShard
from dcl_fast.exchange import native
from dcl_fast.exchange.beta import Betas
from dcl_fast.exchange.distance import distance
from dcl_fast.exchange.layout import Layout, Part, real_dtype, split_parts
from dcl_fast.exchange.portable import TorchKernel
from dcl_fast.exchange.previous import Previous
from dcl_fast.exchange.state import State

# A captured graph holds an engine's addresses, and nothing says when the graph is gone.
_captured: set["Engine"] = set()


@cache
def _say_once(device_type: str, reason: str) -> None:
    warnings.warn(
        f"dcl_fast is using its slower PyTorch path on {device_type}: {reason}", stacklevel=2
    )


def _is_native(backend: str, device: torch.device) -> bool:
    if backend == "torch":
        return False
    reason = native.unavailable(device)
    if reason and backend == "native":
        raise RuntimeError(f"backend='native' cannot serve {device}: {reason}")
    if reason:
        _say_once(device.type, reason)
    return not reason


class Stage:
    """A part and its kernel, with the copies that a staged part needs."""

    def __init__(self, part: Part, state: State, is_native: bool, weigh: bool) -> None:
        self.part = part
        self._kernel = (native.NativeKernel if is_native else TorchKernel)(part, state, weigh)

    def run(
        self,
        action: Action,
        beta: float | None = 0.0,
        seed: int = 0,
        advance: bool = False,
        sums: Tensor | None = None,
    ) -> None:
        """With no `beta`, the members' betas are read from the device."""
        self.part.stage()
        self._kernel.run(action, beta, seed, advance, sums)
        if self.part.staged and action in (Action.blend, Action.adopt):
            with torch.inference_mode():  # inference tensors, too, may be written
                for tensor, stand_in in self.part.staged:
                    tensor.copy_(stand_in)


class Engine:
    """Exchanges within one process."""

    def __init__(
        self,
        layout: Layout,
        weighting: str,
        backend: str,
        round: Tensor | None = None,
        extrapolate: bool = False,
        excluded: Tensor | None = None,
        *,
        contiguous: Collection[int] = (),
        shard: MemberShard | None = None,
    ) -> None:
        self.layout = layout
        device = layout.device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        if self._capturing():
            raise RuntimeError(
                "an exchange cannot be planned during CUDA graph capture: make a Communicator and "
                "exchange once before capturing, and do not move parameters afterwards"
            )
        self._native = _is_native(backend, device)
        self.shard = shard or MemberShard(range(layout.members), layout.members)
        # The PyTorch path seeds a generator with the round, so there it stays on the host.
        home = device if self._native else torch.device("cpu")
        with torch.inference_mode(False):  # or they could not be written outside that mode
            round = (
                torch.zeros(1, dtype=torch.int64, device=home) if round is None else round.to(home)
            )
            self._parts = split_parts(layout, weighting == "layer" or extrapolate, contiguous)
            self.state = State(
                device,
                layout.members,
                len(layout.spans),
                weighting,
                0.5 ** self.shard.member_count.bit_length(),
                round,
                Previous(layout, self._parts) if extrapolate else None,
                excluded,
            )
            self._plan()

    def _plan(self) -> None:
        self._stages = [Stage(part, self.state, self._native, weigh=True) for part in self._parts]

    def _capturing(self) -> bool:
        return self._stream is not None and torch.cuda.is_current_stream_capturing()

    @property
    def in_graph(self) -> bool:
        """Whether a CUDA graph holds an exchange of this engine, or is capturing now."""
        return self in _captured or self._capturing()

    def store_betas(self, betas: Betas) -> None:
        """Puts beta on the device, where graphs read it."""
        if self._capturing():
            raise RuntimeError(
                "beta cannot be set during CUDA graph capture; set it between replays"
            )
        self.follow_stream()
        self.state.store_betas(betas)

    @property
    def can_let_go(self) -> bool:
        staged = any(part.staged for part in self._parts)
        return self._native and not staged and not self.layout.replica_groups

    def let_go(self) -> None:
        """Keeps only the members' addresses, which is enough to exchange."""
        for part in self._parts:
            part.sources = []
        self.layout = Layout(self.layout.members, self.layout.device, [], [], [], [])

    def exchange(self, betas: Betas, seed: int, written: Sequence[Tensor]) -> None:
        """Under capture, `betas` must be those that are stored. `written` are the members' tensors
        that autograd may have saved."""
        beta = None
        if self._capturing():
            _captured.add(self)
        elif isinstance(betas, tuple):
            self.store_betas(betas)
        else:
            self.follow_stream()
            beta = betas
        if beta == 0 or self.shard.member_count == 1:
            self._run(Action.none, beta, seed)
            return
        # The kernel writes behind autograd's and autocast's backs. Its pass would push the tensors'
        # objects out of the cache, so this comes first.
        if written:
            increment_version(written)
            torch.clear_autocast_cache()
        self._run(Action.blend, beta, seed)

    def _run(self, action: Action, beta: float | None, seed: int) -> None:
        for stage in self._stages:
            stage.run(action, beta, seed, advance=stage is self._stages[-1])

    def follow_stream(self) -> None:
        """Two streams never use the engine's memory at once, and it is not freed under either."""
        if self._stream is None or self._capturing():
            return
        if (stream := torch.cuda.current_stream(self.layout.device)) != self._stream:
            stream.wait_stream(self._stream)
            self._stream = stream
            staged = [stand_in for part in self._parts for _, stand_in in part.staged]
            for tensor in (*self.state.tensors(), *staged):
                if tensor.is_cuda:
                    tensor.record_stream(stream)

    def distance(self, excluded: Tensor | None = None) -> float:
        self.follow_stream()
        return distance(self.layout, self._parts, self.layout.members, None, excluded)

    def alpha(self) -> Tensor | None:
        return self.state.merged(1) if self.state.weighting == "layer" else None

    def consensus(self) -> dict[str, Tensor]:
        """For members that are modules or mappings, where every layer is a whole source."""
        layout = self.layout
        found: dict[int, Tensor] = {}
        for stage in self._stages:
            part = stage.part
            sums = torch.empty(part.size, dtype=real_dtype(part.dtype), device=layout.device)
            stage.run(Action.consensus, sums=sums)
            pieces = sums.split([span.size for span in part.spans])
            for span, values in zip(part.spans, pieces, strict=True):
                like = part.sources[span.source][0]
                found[span.layer] = _owned(values.as_strided(like.shape, like.stride()), like)
        named = {name: found[layer] for layer, name in enumerate(layout.names)}
        for name, (layer, tie) in layout.ties.items():
            first = layout.sources[layer][0]
            values = torch.empty_strided(
                first.shape, first.stride(), dtype=first.dtype, device=first.device
            )
            named[name] = _owned(
                values.copy_(found[layer]).as_strided(tie.shape, tie.stride()), tie
            )
        return named | {name: _owned(tensor, tensor) for name, tensor in layout.shared.items()}


def _owned(values: Tensor, like: Tensor) -> Tensor:
    """A contiguous copy with a storage of its own, which is safe in any checkpoint code."""
    return values.detach().to(like.dtype, copy=True, memory_format=torch.contiguous_format)
