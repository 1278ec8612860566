"""Reads training options from a TOML file."""

import tomllib
from pathlib import Path
from typing import Any, get_args, get_type_hints

from askvit.errors import InputError, require_choice, require_type
from askvit.options import DATA_OPTIONS, TrainOptions, parse_value

ARGUMENT_TYPES = {"model": str, "data": str, "out": str, "switches": dict}
COMMA_SEPARATED_OPTIONS = ("mean", "std", "classes", *DATA_OPTIONS)


def read_config(path: Path) -> dict[str, Any]:
    """Return the keywords of `askvit.train`. A key is spelled like its flag, and `[switches]` holds the switches.

    Raises:
        InputError: If `path` is not TOML, or a key is unknown, is repeated or has a value of the wrong type.
    """
    try:
        table = tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(
            f'Cannot read {path}: {error}. It must be TOML in UTF-8, with lines such as epochs = 6 and eps = "8/255".'
        ) from error
    annotations = get_type_hints(TrainOptions) | ARGUMENT_TYPES
    config = {}
    for name, value in _normalize_keys(table, path).items():
        require_choice(f"key in {path}", name, annotations)
        config[name] = _convert_value(name, value, annotations[name])
        # The result is discarded: it turns 6 into 6.0, which would change the hashed name of the run directory.
        require_type(f"In {path}, {name}", config[name], annotations[name])
    switches = _normalize_keys(config.get("switches", {}), path)
    switches |= {name: parse_value(value) for name, value in switches.items() if isinstance(value, str)}
    return config | {"switches": switches}


def _convert_value(name: str, value: Any, annotation: Any) -> Any:
    """Convert between TOML's spelling of a value and the command line's, such as [1, 2] and "1,2"."""
    if isinstance(value, list) and name in COMMA_SEPARATED_OPTIONS:
        return ",".join(map(str, value))
    if isinstance(value, int) and name in DATA_OPTIONS:
        return str(value)
    if isinstance(value, str) and str not in (annotation, *get_args(annotation)):
        return parse_value(value)
    return value


def _normalize_keys(table: dict[str, Any], path: Path) -> dict[str, Any]:
    keywords = {}
    for key, value in table.items():
        name = key.lower().strip("-").replace("-", "_")
        if name in keywords:
            raise InputError(f"{path} gives {name} twice, in two spellings. Remove {key!r}.")
        keywords[name] = value
    return keywords
