"""Resolves a callable to a `Model`. It either classifies images, or takes no argument and builds what does."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from askvit.classifiers.function import FunctionModule
from askvit.errors import InputError, get_first_line
from askvit.models.metadata import Model, wrap_model

type ClassifierFunction = Callable[[Tensor], Any]


def load_callable(source: Callable[..., Any], plugin_spec: str | None = None) -> Model:
    """Return the model that `source` is or builds. `plugin_spec` is the `file.py:function` that names it, if any.

    A callable with optional parameters alone could be either. It is a builder if `plugin_spec` is given.

    Raises:
        InputError: If a builder raises or returns no model, or a function requires more than the images.
    """
    name = plugin_spec or get_function_name(source)
    if _is_builder(source, is_plugin=plugin_spec is not None):
        try:
            source = source()
        except Exception as error:
            raise InputError(f"{name} fails with {type(error).__name__}: {get_first_line(error)}") from error
        if not callable(source):
            raise InputError(f"{name} must return a torch.nn.Module or a function, not a {type(source).__name__}.")
    if isinstance(source, nn.Module):
        return wrap_model(source, name)
    if not _accepts_arguments(source, 1):
        raise InputError(f"{name} must take the images as its only required argument, or take none and build a model.")
    return wrap_model(FunctionModule(source), name)


def get_function_name(function: Callable[..., Any]) -> str:
    if isinstance(function, partial):
        return get_function_name(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _is_builder(source: Callable[..., Any], is_plugin: bool) -> bool:
    if isinstance(source, nn.Module):
        return False
    if inspect.isclass(source):
        return True
    return _accepts_arguments(source, 0) and (is_plugin or not _accepts_arguments(source, 1))


def _accepts_arguments(function: Callable[..., Any], argument_count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * argument_count)
    except TypeError:
        return False
    except ValueError:  # a compiled function may have no signature
        return argument_count == 1
    return True
