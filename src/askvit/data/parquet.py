"""Reads encoded images from a column of parquet files."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from io import BytesIO
from itertools import accumulate
from mmap import ACCESS_READ, mmap
from pathlib import Path
from tempfile import TemporaryFile, gettempdir

import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from askvit.data.dataset import ImageSet, Source
from askvit.data.decoding import ImageDecodeError, decode_image
from askvit.data.resizing import ResizedSource
from askvit.errors import InputError, get_first_line


class Parquet:
    """Holds one row group in memory at a time."""

    encoded = True

    def __init__(self, paths: list[Path], column: str) -> None:
        self.column = column
        files = {path: pq.read_metadata(path) for path in paths}
        self.groups = [(path, group) for path, file in files.items() for group in range(file.num_row_groups)]
        self.starts = [0, *accumulate(files[path].row_group(group).num_rows for path, group in self.groups)]
        self.cached_group: tuple[int, pa.ChunkedArray] | None = None

    def read(self, rows: list[int]) -> Iterator[Tensor | ImageDecodeError]:
        for row in rows:
            path, _ = self.groups[bisect_right(self.starts, row) - 1]
            yield decode_image(BytesIO(self.read_bytes(row)), f"{self.get_name(row)} of {path}")

    def read_bytes(self, row: int) -> bytes:
        group = bisect_right(self.starts, row) - 1
        cell = self._read_group(group)[row - self.starts[group]].as_py()
        return (cell["bytes"] if isinstance(cell, dict) else cell) or b""

    def get_name(self, row: int) -> str:
        return f"row {row}"

    def _read_group(self, index: int) -> pa.ChunkedArray:
        if self.cached_group is None or self.cached_group[0] != index:
            path, group = self.groups[index]
            with translate_parquet_errors(path), pq.ParquetFile(path) as file:
                cells = file.read_row_group(group, [self.column], use_threads=False).column(0)
                self.cached_group = (index, cells)
        return self.cached_group[1]


class UnpackedParquet:
    """The encoded images of parquet files, copied into a temporary file from which each can be read by itself."""

    encoded = True

    def __init__(self, origin: Parquet) -> None:
        self.origin = origin
        try:
            with TemporaryFile() as file:
                sizes = (file.write(origin.read_bytes(row)) for row in range(origin.starts[-1]))
                self.starts = [0, *accumulate(sizes)]
                file.flush()
                self.contents = mmap(file.fileno(), 0, access=ACCESS_READ)
        except OSError as error:
            raise InputError(
                f"Cannot unpack the parquet files into {gettempdir()}: {error.strerror}. Set TMPDIR to a directory "
                "with free space for a copy of them."
            ) from error

    def read(self, rows: list[int]) -> Iterator[Tensor | ImageDecodeError]:
        return (
            decode_image(BytesIO(self.contents[self.starts[row] : self.starts[row + 1]]), self.get_name(row))
            for row in rows
        )

    def get_name(self, row: int) -> str:
        return self.origin.get_name(row)


def with_random_access(data: ImageSet) -> ImageSet:
    """Return `data` with random access. Out of order, parquet would read a whole row group for each image."""
    return replace(data, source=_unpack_source(data.source))


def _unpack_source(source: Source) -> Source:
    if isinstance(source, ResizedSource):
        return replace(source, origin=_unpack_source(source.origin))
    return UnpackedParquet(source) if isinstance(source, Parquet) else source


@contextmanager
def translate_parquet_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole parquet file: {get_first_line(error)}") from error
