"""The input and the output of every layout's reader."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from askvit.data.dataset import ImageSet
from askvit.errors import InputError

type SplitLoader = Callable[[], ImageSet]
type Splits = dict[str, SplitLoader]


class UnlabelledSplitError(InputError):
    """A split has images but no labels, as the test split of a competition does."""


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The options that decide how data is read. `askvit.options.ThreatOptions` documents them."""

    layout: str | None = None
    table: str | None = None
    file_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None


@dataclass(frozen=True)
class Reading:
    """One interpretation of the data, with the files that it accounts for."""

    description: str
    splits: Splits
    used_files: list[Path] = field(default_factory=list)  # all but image files
    used_image_count: int = 0  # image files that are in a split
    has_columns: bool = False  # whether the column options apply
    notes: tuple[str, ...] = ()


def defer_error(error: InputError) -> SplitLoader:
    """Return a loader that raises `error`, so that a faulty split stops only the jobs that use it."""

    def raise_error() -> ImageSet:
        raise error

    return raise_error
