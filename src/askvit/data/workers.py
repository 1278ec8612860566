"""Runs decoding tasks in worker processes."""

import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from askvit.errors import InputError

MAX_WORKERS = 8


def parallel_map[T, R](function: Callable[[T], R], tasks: Iterable[T], use_workers: bool) -> Iterator[R]:
    """Yield `function(task)` for each of `tasks` in order, computing a few ahead if `use_workers`.

    Only Linux forks workers: elsewhere each would run the user's script again.
    """
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 0
    worker_count = min(core_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), MAX_WORKERS)
    if worker_count < 2 or not use_workers or multiprocessing.current_process().daemon:
        yield from map(function, tasks)
        return
    loader = DataLoader(
        _TaskDataset(function),
        batch_size=None,
        sampler=tasks,
        num_workers=worker_count,
        generator=torch.Generator(),
        multiprocessing_context="fork",
        worker_init_fn=_detach_process_group,
    )
    for result in map(pickle.loads, loader):
        if isinstance(result, InputError):
            raise result
        yield result


@dataclass(frozen=True)
class _TaskDataset(Dataset[bytes]):
    """Returns pickled results. Tensors would go through shared memory, of which a container has 64 MB."""

    function: Callable[[Any], Any]

    def __getitem__(self, task: Any) -> bytes:
        try:
            return pickle.dumps(self.function(task))
        except InputError as error:  # the loader would put a traceback into its message
            return pickle.dumps(error)


def _detach_process_group(worker_id: int) -> None:
    """Keep SIGINT and SIGTERM from the worker: a run saves before it stops, which it cannot once a worker has died."""
    os.setpgid(0, 0)
