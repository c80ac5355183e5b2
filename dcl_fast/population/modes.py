"""Train and eval modes. They are switched through `Module.train`, which modules may override."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from dcl_fast.torch_internals import NormBase


class TrainingMode:
    """Puts a model in training mode, except for the parts that were left in eval mode on purpose.

    Those are each subtree in eval mode with no trainable parameter, and BatchNorm in eval mode. A
    model whose root is in eval mode, as `from_pretrained` returns it, says nothing about its parts:
    there the last known choice applies, or at first only frozen BatchNorm stays in eval mode.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._eval_subtrees = {
            module: _capture_modes([module])
            for module in model.modules()
            if _is_batch_norm_in_eval_mode(module) and module.affine and _is_frozen(module)
        }
        self.apply()

    def apply(self) -> None:
        if self._model.training:
            subtrees = _find_eval_subtrees(self._model)
            self._eval_subtrees = {root: _capture_modes([root]) for root in subtrees}
        self._model.train()
        for root, modes in self._eval_subtrees.items():
            if isinstance(root, NormBase) or _is_frozen(root):
                _restore_modes(modes)


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def _is_batch_norm_in_eval_mode(module: nn.Module) -> bool:
    return isinstance(module, NormBase) and not module.training


def _find_eval_subtrees(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the subtrees that stay in eval mode. A Dropout inside a subtree that has trainable
    parameters follows that subtree, although it has none itself."""
    for child in module.children():
        is_left_in_eval_mode = module.training and not child.training
        if _is_batch_norm_in_eval_mode(child) or (is_left_in_eval_mode and _is_frozen(child)):
            yield child
        else:
            yield from _find_eval_subtrees(child)


def _capture_modes(models: Sequence[nn.Module]) -> list[tuple[nn.Module, bool]]:
    return [(module, module.training) for model in models for module in model.modules()]


def _restore_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    for module, was_training in modes:  # parents come first, and also switch their children
        if module.training != was_training:
            module.train(was_training)


def overrides_mode_switch(model: nn.Module) -> bool:
    """Return whether switching the mode of `model` runs code other than torch's."""
    return any(
        getattr(getattr(module, name), "__func__", None) is not getattr(nn.Module, name)
        for module in model.modules()
        for name in ("train", "eval")
    )


@contextmanager
def evaluation_mode(models: Sequence[nn.Module]) -> Iterator[None]:
    """Put `models` in eval mode, and restore the mode of each submodule on exit."""
    modes = _capture_modes(models)
    try:
        for model in models:
            model.eval()
        yield
    finally:
        _restore_modes(modes)
