"""Ends an attack when a function's query limit is reached, and keeps what it has found."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from askvit.attacks.state import AttackState
from askvit.classifiers.counting import QueryLimitError
from askvit.classifiers.function import get_query_counter
from askvit.threat_models.corruptions.threat_model import Corruptions

QUERY_LIMIT_REACHED = "query limit reached"  # a stored key of `diagnostics`: the number of searches that it ended


@contextmanager
def stop_at_query_limit(state: AttackState[Any]) -> Iterator[None]:
    """Suppress `QueryLimitError`, and count it in `state.diagnostics`, if a partial search is valid."""
    try:
        yield
    except QueryLimitError:
        if isinstance(state.threat, Corruptions):  # its metrics are means over all conditions, and not upper bounds
            raise
        state.diagnostics[QUERY_LIMIT_REACHED] += 1


def reserve_queries(state: AttackState[Any], image_count: int) -> AbstractContextManager[None]:
    """Withhold the queries for `image_count` predictions inside the context, so that they can be made after it."""
    model = state.reference_model
    return get_query_counter(model.module).reserve_queries(image_count * model.eot_samples)
