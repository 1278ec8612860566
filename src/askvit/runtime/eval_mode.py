"""Temporary eval mode."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.fx import GraphModule


def switch_to_eval_mode(module: nn.Module) -> None:
    """Call `module.eval()`, also if it contains an exported program, whose `train` and `eval` raise.

    The mode of such a program was fixed by its export, so only its `training` flags change.
    """
    programs = [submodule for submodule in module.modules() if isinstance(submodule, GraphModule)]
    overrides = [(program, name, vars(program).pop(name)) for program in programs for name in _get_overrides(program)]
    try:
        module.eval()
    finally:
        for program, name, method in overrides:
            vars(program)[name] = method


def _get_overrides(program: GraphModule) -> list[str]:
    return [name for name in ("train", "eval") if name in vars(program)]


@contextmanager
def set_eval_mode(module: nn.Module) -> Iterator[None]:
    """Put `module` in eval mode, and restore the `training` flag of each submodule on exit."""
    training_flags = [(submodule, submodule.training) for submodule in module.modules()]
    switch_to_eval_mode(module)
    try:
        yield
    finally:
        for submodule, was_training in training_flags:
            submodule.training = was_training
