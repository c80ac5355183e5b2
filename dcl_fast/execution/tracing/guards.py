"""Snapshots of the Python state that the members' steps can read."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn

from dcl_fast.python_state import PythonStateGuard
from dcl_fast.torch_internals import list_global_module_hooks


class PopulationGuard:
    """A snapshot of each member's attributes, and one of the state that all members share: the
    `user_functions`, and the globals and classes that those and the members use.

    Attributes:
        distinct_rows: One row for each group of members with equal snapshots. A trace that has
            been verified on these is expected to hold for all.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        member_tensors: Sequence[Sequence[Tensor]],
        user_functions: Sequence[Any],
    ) -> None:
        self._models, self._user_functions = models, user_functions
        self.boundary_ids = set(map(id, chain(models, *member_tensors)))
        self._members = [self._create_member_guard(row) for row in range(len(models))]
        self._update_shared_guard()

    def has_changed(self, row: int) -> bool:
        """Return whether anything has changed that the step of this member can read."""
        return self._shared.has_changed() or self._members[row].has_changed()

    def refresh(self) -> bool:
        """Take a new snapshot of whatever has changed, and return whether anything had."""
        changed_rows = [row for row, guard in enumerate(self._members) if guard.has_changed()]
        if not changed_rows and not self._shared.has_changed():
            return False
        for row in changed_rows:
            self._members[row] = self._create_member_guard(row)
        self._update_shared_guard()
        return True

    def get_current_guards(self, row: int) -> list[PythonStateGuard]:
        """Return snapshots of this member's state as it is now, which may be in eval mode."""
        member, shared = self._members[row], self._shared
        return [
            self._create_member_guard(row) if member.has_changed() else member,
            self._create_shared_guard() if shared.has_changed() else shared,
        ]

    def reaches(self, objects: Iterable[Any]) -> bool:
        object_ids = set(map(id, objects))
        return any(guard.reaches(object_ids) for guard in (self._shared, *self._members))

    def list_other_tensors(self) -> list[Tensor]:
        """Return the tensors in reach that are not the members' own."""
        return [tensor for guard in (self._shared, *self._members) for tensor in guard.tensors]

    def _create_member_guard(self, row: int) -> PythonStateGuard:
        return PythonStateGuard([self._models[row]], self.boundary_ids)

    def _create_shared_guard(self) -> PythonStateGuard:
        definitions: dict[int, Any] = {}
        for definition in chain.from_iterable(guard.definitions for guard in self._members):
            # Closures of the same code name the same globals.
            definitions.setdefault(id(getattr(definition, "__code__", definition)), definition)
        roots = [*self._user_functions, *list_global_module_hooks(), *definitions.values()]
        return PythonStateGuard(roots, self.boundary_ids, follows_globals=True)

    def _update_shared_guard(self) -> None:
        self._shared = self._create_shared_guard()
        first_rows: dict[Any, int] = {}
        for row, guard in enumerate(self._members):
            first_rows.setdefault(guard.signature, row)
        self.distinct_rows = list(first_rows.values())
        if self._shared.reaches(set(map(id, self._models[1:]))):  # as in `scales[model]`
            self.distinct_rows = list(range(len(self._models)))
