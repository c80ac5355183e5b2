"""Turns what users pass as members into a Layout, and notices when it has gone stale."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate, chain
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dcl_fast.exchange.layout import Layout, Source, Span
from dcl_fast.exchange.memory import check_disjoint, same_values, unusable
from dcl_fast.exchange.options import check_int
from dcl_fast.exchange.watch import Watch
from dcl_fast.exchange.wrappers import CHILDREN, wrapper_of
from dcl_fast.torch_internals import get_parameter_table, get_submodule_table

Member = nn.Module | Mapping[str, Tensor]
Pattern = str | re.Pattern[str]
Include = Pattern | Sequence[Pattern] | Callable[[str], bool] | None
Buffers = Tensor | Sequence[Tensor]

_TRAITS = ("shape", "dtype", "device")
_kind = attrgetter(*_TRAITS)


class Members(Protocol):
    def layout(self) -> Layout:
        """Validates the members as they are now."""

    def watch(self, layout: Layout) -> Watch:
        """A quick test of whether the layout just made still holds."""


def _check_source(source: Source, label: str) -> None:
    for member, reason in enumerate(map(unusable, source)):
        if reason:
            raise TypeError(f"{label} of member {member} {reason}")
    kinds = list(map(_kind, source))
    if kinds.count(kinds[0]) < len(kinds):
        member = next(i for i, kind in enumerate(kinds) if kind != kinds[0])
        pairs = zip(_TRAITS, kinds[member], kinds[0], strict=True)
        what, mine, theirs = next(pair for pair in pairs if pair[1] != pair[2])
        raise ValueError(f"{label} has {what} {mine} in member {member} but {theirs} in member 0")


class FlatMembers:
    """A [K, N] tensor or K 1-D tensors, cut into layers of the given sizes."""

    def __init__(self, buffers: Buffers, sizes: Iterable[int]) -> None:
        self.buffers = buffers if isinstance(buffers, Tensor | list) else list(buffers)
        self.sizes = list(sizes)
        if set(map(type, self.sizes)) != {int} or min(self.sizes) < 0:
            self.sizes = [check_int(f"sizes[{i}]", size, 0) for i, size in enumerate(self.sizes)]

    def layout(self) -> Layout:
        matrix = self.buffers if isinstance(self.buffers, Tensor) else None
        if matrix is not None:
            if reason := unusable(matrix):
                raise TypeError(f"the buffer {reason}")
            if matrix.ndim != 2:
                raise ValueError(f"expected a [K, N] tensor, got shape {tuple(matrix.shape)}")
        source = list(self.buffers if matrix is None else matrix.detach().unbind())
        if not source:
            raise ValueError("there are no members")
        if matrix is None:
            _check_source(source, "the buffer")
            if source[0].ndim != 1:
                raise ValueError(
                    f"buffers must be 1-D; member 0 has shape {tuple(source[0].shape)}"
                )
        if (total := sum(self.sizes)) != len(source[0]):
            raise ValueError(f"sizes add up to {total}, but a member has {len(source[0])} values")
        if matrix is None or not matrix.is_contiguous():
            check_disjoint(source, lambda member: f"the buffer of member {member}")
        starts = accumulate(self.sizes, initial=0)
        spans = [Span(0, next(starts), size, layer) for layer, size in enumerate(self.sizes)]
        names = list(map(str, range(len(spans))))
        tensors = source if matrix is None else [matrix]
        return Layout(len(source), source[0].device, [source], spans, names, tensors, matrix)

    def watch(self, layout: Layout) -> Watch:
        watch = Watch(self.buffers.__iter__) if layout.matrix is None else Watch()
        for tensor in layout.tensors:
            watch.tensor(tensor)
        return watch


class _Walk:
    """Members' tensors by name, and every object whose change could alter them."""

    def __init__(self, models: Iterable[Member]) -> None:
        self.modules: list[nn.Module] = []
        self.mappings: list[Mapping[str, Tensor]] = []
        self.parameters: list[Tensor] = []
        self.replica_groups: list[Any] = []
        self.names: list[str] = []  # frozen ones too
        self.members: list[dict[str, Tensor]] = []
        for model in models:
            self.members.append({})
            if isinstance(model, nn.Module):
                self._visit(model, "", ())
            elif isinstance(model, Mapping):
                self._read(model)
            else:
                raise TypeError(
                    f"member {len(self.members) - 1} is a {type(model).__name__}; expected an "
                    "nn.Module or a mapping of names to tensors"
                )

    def _read(self, mapping: Mapping[str, Tensor]) -> None:
        self.mappings.append(mapping)
        for name, value in mapping.items():
            self.names.append(name)
            if not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex():
                self.members[-1][name] = value

    def _visit(self, module: nn.Module, prefix: str, parents: tuple[int, ...]) -> None:
        wrapper = wrapper_of(type(module))  # type: ignore[arg-type]
        if wrapper and not CHILDREN[wrapper]:
            raise TypeError(
                f"member {len(self.members) - 1} is sharded by FSDP at '{prefix[:-1]}' "
                f"({type(module).__name__}); sharded members cannot be exchanged"
            )
        if wrapper == "DistributedDataParallel":
            self.replica_groups.append(module.process_group)
        self.modules.append(module)
        for name, parameter in get_parameter_table(module).items():
            if parameter is not None:
                self.parameters.append(parameter)
                self.names.append(prefix + name)
                if parameter.requires_grad:
                    self.members[-1][prefix + name] = parameter
        if children := get_submodule_table(module):
            parents = (*parents, id(module))
            for name, child in children.items():
                if child is not None and id(child) not in parents:
                    unnamed = wrapper and name == CHILDREN[wrapper]
                    self._visit(child, prefix if unnamed else f"{prefix}{name}.", parents)


def _matches(pattern: Pattern, name: str) -> bool:
    if isinstance(pattern, re.Pattern):
        return pattern.search(name) is not None
    return fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*")


def _included(include: Include, names: Iterable[str]) -> set[str]:
    if callable(include):
        tests = [(include, include)]
    else:
        patterns = include if isinstance(include, list | tuple | set) else [include]
        if not patterns or not all(isinstance(pattern, str | re.Pattern) for pattern in patterns):
            raise TypeError(f"include must be name patterns or a predicate, got {include!r}")
        tests = [(p, lambda name, p=p: _matches(p, name)) for p in patterns]  # type: ignore[misc]
    distinct, chosen = list(dict.fromkeys(names)), set()
    for label, test in tests:
        if not (found := set(filter(test, distinct))):
            raise ValueError(f"include={label!r} matches no layer; names look like {distinct[:3]}")
        chosen |= found
    return chosen


def _check_names(members: list[dict[str, Tensor]]) -> None:
    first = members[0].keys()
    for index, member in enumerate(members):
        if member.keys() != first:
            sides = [
                f"only member {who} has {[name for name in mine if name not in theirs][:5]}"
                for who, mine, theirs in ((0, first, member), (index, member, first))
                if any(name not in theirs for name in mine)
            ]
            raise ValueError(f"members differ in their trainable layers: {'; '.join(sides)}")


class ModelMembers:
    """Modules (their trainable parameters) or mappings (all their floating-point tensors)."""

    def __init__(self, models: Iterable[Member], include: Include) -> None:
        if isinstance(models, Mapping | Tensor) or (
            isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList)
        ):
            raise TypeError(f"expected a list of members, got one {type(models).__name__}")
        # A list is kept as it is, so that `models[i] = other` is noticed too.
        self.models: Iterable[Member] = (
            models if isinstance(models, list | nn.ModuleList) else list(models)
        )
        self.include = include
        self._walk: _Walk | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_walk": None}

    def layout(self) -> Layout:
        seen: dict[int, int] = {}
        for index, model in enumerate(self.models):
            if (twin := seen.setdefault(id(model), index)) != index:
                raise ValueError(f"members {twin} and {index} are the same object")
        if not seen:
            raise ValueError("there are no members")
        self._walk = walk = _Walk(self.models)
        members = walk.members
        if self.include is not None:
            chosen = _included(self.include, walk.names)
            members = [{n: t for n, t in member.items() if n in chosen} for member in members]
        _check_names(members)

        layout = Layout(len(members), torch.device("cpu"), [], [], [], [])
        layout.replica_groups = walk.replica_groups
        at_address: dict[int, int] = {}
        for name in members[0]:
            source = [member[name] for member in members]
            _check_source(source, f"layer '{name}'")
            first, index = source[0], len(layout.sources)
            address = first.data_ptr() if first.numel() else None
            alike = len(source) > 1 and address == source[1].data_ptr()
            if alike and all(same_values(first, tensor) for tensor in source):
                layout.shared[name] = first
                continue
            layout.tensors += source
            twin = at_address.setdefault(address, index) if address else index
            if twin != index and all(map(same_values, source, layout.sources[twin])):
                layout.ties[name] = twin, first
                continue
            if index and first.device != layout.device:
                raise ValueError(
                    f"layer '{name}' is on {first.device} but '{layout.names[0]}' is on "
                    f"{layout.device}; give each device's layers a Communicator, with include="
                )
            layout.device = first.device
            layout.sources.append(source)
            layout.spans.append(Span(index, 0, first.numel(), index))
            layout.names.append(name)
        if layout.shared and not layout.sources:
            raise ValueError("the members share every layer, so they are one model")

        # A shared tensor is listed once, so that nothing blended can lie inside it.
        shared = {t.data_ptr(): (name, t) for name, t in layout.shared.items()}.values()
        blended = len(layout.sources) * layout.members

        def describe(i: int) -> str:
            if i >= blended:
                return f"the shared layer '{list(shared)[i - blended][0]}'"
            return f"layer '{layout.names[i // layout.members]}' of member {i % layout.members}"

        check_disjoint([*chain(*layout.sources), *(tensor for _, tensor in shared)], describe)
        return layout

    def watch(self, layout: Layout) -> Watch:
        walk = self._walk
        assert walk is not None
        watch = Watch(self.models.__iter__)
        for mapping in walk.mappings:
            watch.items(mapping.values)
        for module in walk.modules:
            watch.module(module)
        # By address, which is kind to the cache.
        layout.tensors.sort(key=id)
        shared = [member[name] for name in layout.shared for member in walk.members]
        for tensor in (*layout.tensors, *shared):
            watch.tensor(tensor)
        placed = set(map(id, (*layout.tensors, *shared)))
        for parameter in walk.parameters:
            if id(parameter) not in placed:
                watch.tensor(parameter, memory=False)
        return watch
