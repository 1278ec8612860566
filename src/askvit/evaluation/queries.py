"""Limits, shares and journals the queries of an evaluation whose model is a function."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path

from askvit.attacks.draws import SCORING_DRAW_COUNT
from askvit.classifiers.counting import QueryCounter
from askvit.classifiers.function import find_function, get_query_counter
from askvit.classifiers.journal import QueryJournal
from askvit.errors import InputError, format_option, require_positive
from askvit.evaluation.checkpoint import CHECKPOINT_DIRECTORY, EvaluationCheckpoint
from askvit.evaluation.context import EvaluationContext
from askvit.evaluation.result import Result
from askvit.runtime.distributed import DistributedContext
from askvit.storage.locking import is_locked
from askvit.storage.serialization import RESULT_FILE, StrPath, open_record

JOURNAL_STAGE_KEY = "queries"


def make_query_counter(
    max_queries: int | None, out: StrPath | None, distributed_context: DistributedContext
) -> QueryCounter:
    """Return this process's counter. It has an equal part of `max_queries`, and the count of interrupted runs.

    Raises:
        InputError: If `max_queries` is not positive.
    """
    require_positive(max_queries=max_queries)
    counter = QueryCounter()
    if max_queries is not None:
        counter.max_queries = int(max_queries) // distributed_context.world_size
    if out is None:
        return counter
    directory = Path(out).expanduser()
    journal_path = _get_journal_path(directory, distributed_context)
    if journal_path.exists() and not is_locked(directory):
        with closing(QueryJournal(journal_path)) as journal:
            counter.count = journal.read_query_count()
    return counter


@contextmanager
def open_resume_directory(
    context: EvaluationContext, out: StrPath | None, distributed_context: DistributedContext
) -> Iterator[StrPath | None]:
    """Yield `out`, or for a function a temporary directory, which is deleted unless an exception leaves work in it.

    That exception gets the directory as its `resume_directory`, and a note on how to resume.
    """
    is_function = find_function(context.model) is not None
    if not is_function or (out is None and distributed_context.world_size > 1):
        yield out
        return
    directory = Path(tempfile.mkdtemp(prefix="askvit-") if out is None else out).expanduser()
    is_temporary = out is None
    try:
        yield directory
    except BaseException as error:
        if (directory / CHECKPOINT_DIRECTORY).exists():
            is_temporary = False
            vars(error)["resume_directory"] = directory
            error.add_note(f"The finished work is saved. Resume with {format_option('out', str(directory))}.")
        raise
    finally:
        if is_temporary:
            shutil.rmtree(directory)


@contextmanager
def record_queries(
    context: EvaluationContext,
    result: Result,
    checkpoint: EvaluationCheckpoint | None,
    distributed_context: DistributedContext,
) -> Iterator[None]:
    """Journal a function's queries in the locked directory of `checkpoint`, and move their count to `result`.

    Raises:
        InputError: If the directory holds a result with another `max_queries`.
    """
    function = find_function(context.model)
    if function is None:
        yield
        return
    counter = function.query_counter
    if counter.max_queries is not None:
        result.max_queries = counter.max_queries * distributed_context.world_size
    with ExitStack() as stack:
        stack.callback(setattr, function, "query_counter", QueryCounter())
        if checkpoint:
            _require_same_limit(checkpoint.directory, result.max_queries)
            # `validate_directory` compares any shard's file, and so covers the journal before the first real shard.
            checkpoint.write_shard_record(JOURNAL_STAGE_KEY, distributed_context.rank, {})
            journal_path = _get_journal_path(checkpoint.directory, distributed_context)
            function.journal = stack.enter_context(closing(QueryJournal(journal_path)))
            stack.callback(setattr, function, "journal", None)
        yield
    result.query_count = sum(distributed_context.all_gather_object(counter.count))


def share_queries(context: EvaluationContext, fraction: float) -> AbstractContextManager[None]:
    """Make only `fraction` of the available queries available inside the context. What is not used carries over."""
    return get_query_counter(context.model).reserve_queries(0, fraction)


def reserve_scoring_queries(context: EvaluationContext, image_count: int) -> AbstractContextManager[None]:
    """Withhold the fresh draws that score a stochastic function's `image_count` candidates after an attack."""
    query_count = SCORING_DRAW_COUNT * image_count if context.classifier.is_stochastic else 0
    return get_query_counter(context.model).reserve_queries(query_count)


def clear_journal(context: EvaluationContext) -> None:
    """Delete the journal's answers, after the shard that they belong to has been stored."""
    function = find_function(context.model)
    if function and function.journal:
        function.journal.clear_answers()


def _get_journal_path(directory: Path, distributed_context: DistributedContext) -> Path:
    return directory / CHECKPOINT_DIRECTORY / f"{JOURNAL_STAGE_KEY}-{distributed_context.rank}.sqlite"


def _require_same_limit(directory: Path, max_queries: int | None) -> None:
    if not (directory / RESULT_FILE).exists():
        return
    with open_record(directory / RESULT_FILE) as record:
        if record.get("max_queries") != max_queries:
            raise InputError(
                f"{directory} holds a result with another {format_option('max_queries')}. "
                f"Choose another {format_option('out')}."
            )
