"""The one-shot calls, and the op that stands for them in compiled code."""

import secrets
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from dcl_fast.exchange import plans
from dcl_fast.exchange.beta import Beta
from dcl_fast.exchange.engine import Engine
from dcl_fast.exchange.layout import real_dtype
from dcl_fast.exchange.members import Buffers, FlatMembers, Include, Member, ModelMembers
from dcl_fast.exchange.options import BACKENDS, WEIGHTINGS, check_choice, check_seed


def _rule(weighting: str, backend: str) -> tuple[str, str]:
    check_choice("weighting", weighting, WEIGHTINGS)
    return weighting, check_choice("backend", backend, BACKENDS)


def _exchange(
    members: FlatMembers | ModelMembers,
    beta: float | Sequence[float],
    weighting: str,
    backend: str,
    seed: int | None,
) -> Tensor | None:
    if (checked := Beta(beta)).is_function:
        raise TypeError("a one-shot call counts no steps, so beta must be a number or a list")
    rule = _rule(weighting, backend)
    key = plans.key_of(members, *rule) if isinstance(members, ModelMembers) else None
    if kept := plans.find(key):
        engine, written = kept
        if seed is not None:  # as in a new plan
            engine.follow_stream()
            engine.state.round.zero_()
    else:
        layout = members.layout()
        engine, written = Engine(layout, *rule), layout.tensors
    if seed is None and engine.layout.replica_groups and any(t.itemsize == 2 for t in written):
        raise ValueError(
            "DistributedDataParallel replicas must round their 16-bit layers alike: pass a seed= "
            "that is equal on all ranks and new at each call, or use a Communicator"
        )
    # Fresh bits come from the system, so that torch's and Python's generators are left alone.
    seed = secrets.randbits(63) if seed is None else check_seed(seed)
    engine.exchange(checked.at(0, engine.shard), seed, written)
    if not kept and isinstance(members, ModelMembers):
        plans.offer(key, members, engine)
    return engine.alpha()


def communicate(
    models: Iterable[Member],
    beta: float | Sequence[float] = 0.1,
    weighting: str = "layer",
    *,
    include: Include = None,
    backend: str = "auto",
    seed: int | None = None,
) -> Tensor | None:
    """Blends the members toward their consensus once, in place.

    Returns alpha, [layers, K], for the "layer" weighting and None for the others. The arguments
    are the Communicator's, except that 16-bit layers round with fresh bits unless given `seed`.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(communicate)(  # type: ignore[no-any-return]
            models, beta, weighting, include=include, backend=backend, seed=seed
        )
    return _exchange(ModelMembers(models, include), beta, weighting, backend, seed)


def communicate_flat(
    buffers: Buffers,
    sizes: Iterable[int],
    beta: float | Sequence[float] = 0.1,
    weighting: str = "layer",
    *,
    backend: str = "auto",
    seed: int | None = None,
) -> Tensor | None:
    """`communicate` for a [K, N] tensor or K 1-D tensors, with layer lengths that sum to N."""
    if torch.compiler.is_compiling():
        if not isinstance(beta, float | int):  # the op takes one beta
            return torch.compiler.disable(communicate_flat)(  # type: ignore[no-any-return]
                buffers, sizes, beta, weighting, backend=backend, seed=seed
            )
        tensors = [buffers] if isinstance(buffers, Tensor) else list(buffers)
        with torch.no_grad():
            alpha = torch.ops.dcl_fast.exchange(
                tensors, list(sizes), beta, weighting, backend, seed
            )
        return alpha if weighting == "layer" else None
    return _exchange(FlatMembers(buffers, sizes), beta, weighting, backend, seed)


def consensus(
    models: Iterable[Member],
    weighting: str = "layer",
    *,
    include: Include = None,
    backend: str = "auto",
) -> dict[str, Tensor]:
    """The members' weighted average by layer name; NaN where none is finite. Changes nothing."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(consensus)(  # type: ignore[no-any-return]
            models, weighting, include=include, backend=backend
        )
    return Engine(ModelMembers(models, include).layout(), *_rule(weighting, backend)).consensus()


def _unpack(buffers: Sequence[Tensor]) -> Buffers:
    return buffers[0] if len(buffers) == 1 and buffers[0].ndim == 2 else buffers


def _alpha_like(
    buffers: Sequence[Tensor],
    sizes: Sequence[int],
    beta: float = 0.1,
    weighting: str = "layer",
    *_: object,
) -> Tensor:
    shape = len(sizes) if weighting == "layer" else 0, len(_unpack(buffers))
    return buffers[0].new_empty(shape, dtype=real_dtype(buffers[0].dtype))


def _op(
    buffers: Sequence[Tensor],
    sizes: Sequence[int],
    beta: float = 0.1,
    weighting: str = "layer",
    backend: str = "auto",
    seed: int | None = None,
) -> Tensor:
    # The addresses come from these arguments: compiled code may pass copies of the user's tensors.
    alpha = _exchange(FlatMembers(_unpack(buffers), sizes), beta, weighting, backend, seed)
    return _alpha_like(buffers, sizes, beta, weighting) if alpha is None else alpha


# Defined by hand: torch.library.custom_op would import the compiler at the first call.
torch.library.define(
    "dcl_fast::exchange",
    "(Tensor(a!)[] buffers, SymInt[] sizes, float beta=0.1, str weighting='layer', "
    "str backend='auto', SymInt? seed=None) -> Tensor",
    # It plans at each call, which a CUDA graph cannot capture.
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag),
)
torch.library.impl("dcl_fast::exchange", "default", _op)
torch.library.register_fake("dcl_fast::exchange", _alpha_like)
