"""Imports a user's function or class from a spec of the form `file.py:name`."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from askvit.errors import InputError, get_first_line


def is_plugin(spec: str) -> bool:
    return ".py:" in spec or spec.endswith(".py")


def import_plugin(spec: str) -> Any:
    """Execute the file that `spec` names, and return its callable.

    Raises:
        InputError: If `spec` is incomplete, the file is missing or raises an error, or it has no such callable.
    """
    path_without_suffix, _, name = spec.rpartition(".py:")
    if not path_without_suffix or not name:
        raise InputError(f"Name a function in the file, as in {spec.rstrip(':')}:build.")
    file_name = f"{path_without_suffix}.py"
    path = Path(file_name).expanduser().resolve()
    module_spec = spec_from_file_location(f"askvit_plugin_{path.stem}", path)
    if not path.is_file() or module_spec is None or module_spec.loader is None:
        raise InputError(f"No such file: {file_name}.")

    module = module_from_spec(module_spec)
    sys.modules[module_spec.name] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that the file can import its sibling modules
    try:
        module_spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"{file_name} fails on import with {type(error).__name__}: {get_first_line(error)}") from error
    if not callable(getattr(module, name, None)):
        raise InputError(f"{file_name} has no function or class named {name!r}.")
    return getattr(module, name)
