"""Collective operations for the processes that `torchrun` starts. A single process has `world_size=1`."""

import atexit
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

PROCESS_GROUP_TIMEOUT = timedelta(days=7)  # a rank that has finished its shards blocks until the slowest has


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, which prints and writes the files that are identical on every rank."""
        return self.rank == 0

    def all_gather_object[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order. Every rank must call this."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def get_local_indices(self, count: int) -> range:
        """Return this rank's part of `range(count)`."""
        return range(self.rank, count, self.world_size)

    def all_gather_items[T](self, local_items: dict[int, T]) -> list[T]:
        """Return every rank's `local_items`, in the order of their indices. Every rank must call this."""
        items = {index: item for part in self.all_gather_object(local_items) for index, item in part.items()}
        return [items[index] for index in sorted(items)]

    def broadcast_object[T](self, value: T) -> T:
        """Return rank 0's `value`. Every rank must call this."""
        values = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(values, 0)
        return values[0]

    def all_reduce_sum(self, *numbers: float) -> list[float]:
        """Return each of `numbers` summed over the ranks. Every rank must call this."""
        sums = torch.tensor(numbers, dtype=torch.float64)
        if self.world_size > 1:
            distributed.all_reduce(sums)
        return sums.tolist()

    def wrap_ddp(self, module: nn.Module, uses_all_parameters: bool) -> nn.Module:
        """Return `module` with rank 0's weights, and a backward pass that averages gradients over the ranks."""
        if self.world_size == 1:
            return module
        group = distributed.new_group(backend="nccl") if next(module.parameters()).is_cuda else None
        return DistributedDataParallel(module, process_group=group, find_unused_parameters=not uses_all_parameters)


def init_distributed() -> DistributedContext:
    """Under `torchrun`, initialize the process group and select this rank's GPU."""
    if not distributed.is_available():
        return DistributedContext()
    if not distributed.is_initialized():
        if not distributed.is_torchelastic_launched():
            return DistributedContext()
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        distributed.init_process_group("gloo", timeout=PROCESS_GROUP_TIMEOUT)
        atexit.register(distributed.destroy_process_group)
    return DistributedContext(distributed.get_rank(), distributed.get_world_size())
