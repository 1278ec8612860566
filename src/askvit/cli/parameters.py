"""Parameter annotations and conversions that the commands share."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, ArgumentCollection, Parameter
from cyclopts.config import Dict

from askvit.storage.config import read_config

FLATTEN = Parameter(name="*", negative_iterable=())  # each field of an options dataclass becomes a top-level flag
RepeatedFlag = Annotated[list[str] | None, Parameter(negative=())]


def to_keywords(options: Any) -> dict[str, Any]:
    """Return the fields of an options dataclass, which is None if none of its flags was given."""
    if options is None:
        return {}
    return asdict(options)


def apply_config_file(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Fill the omitted flags from the `--config` file, so that their defaults do not override its values."""
    paths = [token.value for argument in arguments if argument.name == "--config" for token in argument.tokens]
    if not paths:
        return
    values = {name.replace("_", "-"): value for name, value in read_config(Path(paths[0])).items()}
    Dict(values, use_commands_as_keys=False, allow_unknown=True)(app, commands, arguments)
