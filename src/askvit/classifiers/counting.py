"""Counts passes through a model, and counts and limits the queries to a function."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from askvit.errors import InputError, format_option


@dataclass
class PassCounter:
    """The number of single-image passes. Each EOT sample counts as one. The field names are stored with results."""

    forward: int = 0
    backward: int = 0


class QueryLimitError(InputError):
    """A batch was withheld from a function, because it would have exceeded the query limit."""


@dataclass
class QueryCounter:
    """The number of images that a function has been called on, including the calls that raised."""

    max_queries: int | None = None
    count: int = 0
    reserved_count: int = 0  # the part of `max_queries` that is kept for later work

    @property
    def available_count(self) -> float:
        """The number of queries that may still be made, which is infinite without `max_queries`."""
        if self.max_queries is None:
            return math.inf
        return max(self.max_queries - self.count - self.reserved_count, 0)

    def add_queries(self, query_count: int) -> None:
        """Count queries that are about to be made, or raise `QueryLimitError` if they are not available."""
        if query_count > self.available_count:
            raise QueryLimitError(
                f"{format_option('max_queries', self.max_queries)} is too small to probe the function and to score "
                f"every image: {self.count:,} queries have been made. Raise it, or score fewer images."
            )
        self.count += query_count

    @contextmanager
    def reserve_queries(self, query_count: int, available_fraction: float = 1) -> Iterator[None]:
        """Withhold `query_count` queries inside the context, and all but `available_fraction` of the others."""
        previous_count = self.reserved_count
        self.reserved_count += query_count
        if self.max_queries is not None:
            self.reserved_count += int(self.available_count * (1 - available_fraction))
        try:
            yield
        finally:
            self.reserved_count = previous_count
