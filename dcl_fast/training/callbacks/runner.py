"""Calls the hooks of one fit's callbacks."""

from collections.abc import Sequence
from typing import Any

from dcl_fast.distributed import DistributedContext
from dcl_fast.training.callbacks.base import Callback, is_user_hook, overrides_hook
from dcl_fast.training.callbacks.logging import LoggingCallback

_HOOKS = "on_fit_start", "on_exchange", "on_epoch_end"


class CallbackRunner:
    def __init__(
        self,
        trainer: Any,
        callbacks: Sequence[Callback],
        loggers: Sequence[LoggingCallback],
        distributed: DistributedContext,
    ) -> None:
        self._trainer, self._callbacks, self._distributed = trainer, callbacks, distributed
        self._loggers = loggers if distributed.rank == 0 else []
        local_hooks = [hook for hook in _HOOKS for c in callbacks if overrides_hook(c, hook)]
        # A hook of any rank counts on all, because looking for its edits is a collective.
        self._active_hooks = set(distributed.concatenate(local_hooks))

    def has_hook(self, hook: str) -> bool:
        return hook in self._active_hooks

    def has_user_hook(self, hook: str) -> bool:
        return any(is_user_hook(callback, hook) for callback in self._callbacks)

    def call(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(self._trainer, *arguments)

    def log(self, hook: str, *arguments: Any) -> None:
        for logger in self._loggers:
            getattr(logger, hook)(self._trainer, *arguments)

    def log_collectively(self, hook: str, *arguments: Any) -> None:
        """Like `log`, for a hook that writes files: an error on rank 0 is raised on all ranks."""
        self._distributed.run_on_main(lambda: self.log(hook, *arguments))
