"""Plans that `communicate` keeps for members that it is given again and again.

A kept plan holds addresses and no tensor or module, and goes when any of its members does.
"""

import re
import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn

from dcl_fast.exchange.engine import Engine
from dcl_fast.exchange.members import ModelMembers
from dcl_fast.exchange.watch import Watch

_MOST_PLANS = 8


class _Plan(NamedTuple):
    engine: Engine
    watch: Watch
    written: int  # tensors
    members: list[Any]  # weak references


_plans: dict[Hashable, _Plan] = {}
_seen: deque[Hashable] = deque(maxlen=_MOST_PLANS)


def key_of(members: ModelMembers, *options: str) -> Hashable:
    """None for mappings, which have no weak references, and for a predicate, which may change."""
    include = members.include
    patterns = tuple(include) if isinstance(include, list | tuple | set) else (include,)
    if include is not None and not all(isinstance(each, str | re.Pattern) for each in patterns):
        return None
    if not all(isinstance(model, nn.Module) for model in members.models):
        return None
    return tuple(map(id, members.models)), patterns, options


def find(key: Hashable) -> tuple[Engine, list[Tensor]] | None:
    """The engine and the tensors that it writes, if a plan is kept and still holds."""
    if (plan := _plans.get(key)) and not plan.engine.in_graph:
        if (tensors := plan.watch.tensors(plan.written)) is not None:
            return plan.engine, tensors
        _plans.pop(key, None)
    return None


def offer(key: Hashable, members: ModelMembers, engine: Engine) -> None:
    """Keeping a plan takes time, so that waits for a second call with the same key."""
    if key is None or not engine.can_let_go:
        return
    if key not in _seen:
        return _seen.append(key)
    watch, written = members.watch(engine.layout), len(engine.layout.tensors)
    if watch.can_let_go:
        watch.let_go()
        engine.let_go()
        ends = [weakref.ref(model, lambda _: _plans.pop(key, None)) for model in members.models]
        _plans[key] = _Plan(engine, watch, written, ends)
        for oldest in list(_plans)[:-_MOST_PLANS]:
            _plans.pop(oldest, None)
