"""Notices an edit of the weights from torch's counts of in-place writes."""

from collections import deque
from collections.abc import Iterable

from torch import Tensor

from dcl_fast.torch_internals import get_version

_REMEMBERED = 16  # exchanges
_PATIENCE = 3  # exchanges in a row with more writes, after which that is how the members now train


class Writes:
    """A training step writes to the parameters the same number of times as the last one did, so
    further writes are someone else's: `load_state_dict`'s, say."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = [tensor for tensor in tensors if not tensor.is_inference()]
        self._rates: deque[float] = deque(maxlen=_REMEMBERED)  # writes a step
        self._mark: tuple[int, int] | None = None
        self._unusual = 0

    def mark(self, steps: int | None) -> None:
        """Counts from here, or with None not until the next mark."""
        self._mark = None if steps is None else (sum(map(get_version, self._tensors)), steps)

    def edited(self, steps: int) -> bool:
        """Once for each mark."""
        if self._mark is None:
            return False
        rate = (sum(map(get_version, self._tensors)) - self._mark[0]) / (steps - self._mark[1])
        # One interval with no writes may have had no training; two show a fused optimizer.
        known = any(self._rates) or len(self._rates) > 1
        self._unusual = self._unusual + 1 if known and rate > max(self._rates) else 0
        if not self._unusual or self._unusual >= _PATIENCE:
            self._rates.append(rate)
        return self._unusual > 0
