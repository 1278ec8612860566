"""Shows the fields of an options dataclass as keywords of the function that takes them as `**options`."""

import ast
import inspect
from collections.abc import Callable
from dataclasses import fields
from itertools import pairwise
from typing import Any


def get_attribute_docs(documented_class: type) -> dict[str, str]:
    """Return the docstring below each annotated attribute of `documented_class` and its bases, on one line."""
    docs = {}
    for base in reversed(documented_class.__mro__):
        if not base.__module__.startswith("askvit."):
            continue
        (definition,) = ast.parse(inspect.getsource(base)).body
        assert isinstance(definition, ast.ClassDef)
        for statement, next_statement in pairwise(definition.body):
            match statement, next_statement:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    docs[name] = " ".join(text.split())
    return docs


def expose_options(function: Callable[..., Any], options_class: type) -> None:
    """Replace `**options` by the fields of `options_class` in what `help` and `inspect.signature` show."""
    signature = inspect.signature(function)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    if len(parameters) == len(signature.parameters):
        return
    keywords = [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for field in fields(options_class)
    ]
    function.__signature__ = signature.replace(parameters=parameters + keywords)  # type: ignore[attr-defined]
    entries = [f"    {name}: {text}" for name, text in get_attribute_docs(options_class).items()]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keyword Args:", *entries])
