"""Runs a study's jobs: sequentially in this process, or in worker processes as their dependencies finish."""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager
from functools import partial

import torch

from askvit.storage.serialization import ProgressCallback, ignore_progress
from askvit.studies.jobs import Job


def run_jobs(jobs: Sequence[Job], worker_count: int, device: str | None, progress: ProgressCallback) -> None:
    """Run the `jobs` that are not done. Each job must come after its dependencies.

    `progress` receives the fraction of those jobs that has finished.
    """
    pending_jobs = [job for job in jobs if not job.is_done()]
    if worker_count > 1 and pending_jobs:
        _run_in_parallel(pending_jobs, worker_count, device, progress)
    else:
        _run_sequentially(pending_jobs, device, progress)


def _run_sequentially(jobs: list[Job], device: str | None, progress: ProgressCallback) -> None:
    for index, job in enumerate(jobs):
        title = f"Job {index + 1:,} of {len(jobs):,}: {job.name}"
        job.run(device, partial(_report_job_progress, progress, title, index / len(jobs)))


def _report_job_progress(
    progress: ProgressCallback, title: str, finished_fraction: float, phase: str, phase_fraction: float
) -> None:
    """`phase_fraction` restarts at 0 in each phase of a job, so the reported total counts finished jobs only."""
    progress(title, finished_fraction)


def _run_in_parallel(jobs: list[Job], worker_count: int, device: str | None, progress: ProgressCallback) -> None:
    queued_jobs = list(jobs)
    running_jobs: dict[Future[None], Job] = {}
    with _open_executor(worker_count) as executor:
        while queued_jobs or running_jobs:
            unfinished_directories = {job.directory for job in (*queued_jobs, *running_jobs.values())}
            ready_jobs = [
                job
                for job in queued_jobs
                if unfinished_directories.isdisjoint(dependency.directory for dependency in job.dependencies)
            ]
            idle_worker_count = worker_count - len(running_jobs)
            for job in ready_jobs[:idle_worker_count]:
                queued_jobs.remove(job)
                running_jobs[executor.submit(job.run, device, ignore_progress)] = job

            finished_count = len(jobs) - len(unfinished_directories)
            progress(f"{finished_count:,} of {len(jobs):,} jobs are done", finished_count / len(jobs))
            for future in wait(running_jobs, return_when=FIRST_COMPLETED).done:
                future.result()
                del running_jobs[future]


@contextmanager
def _open_executor(worker_count: int) -> Iterator[ProcessPoolExecutor]:
    """On an exception, send SIGTERM to the workers and wait for their checkpoints.

    `ProcessPoolExecutor.terminate_workers` would not wait.
    """
    context = multiprocessing.get_context("spawn")
    unrelated_children = set(multiprocessing.active_children())
    worker_counter = context.Value("i", 0)
    thread_count = max(torch.get_num_threads() // worker_count, 1)
    initializer = partial(_initialize_worker, worker_counter, thread_count)
    with ProcessPoolExecutor(worker_count, context, initializer) as executor:
        try:
            yield executor
        except BaseException:
            for worker in set(multiprocessing.active_children()) - unrelated_children:
                worker.terminate()
            raise


def _initialize_worker(worker_counter: multiprocessing.sharedctypes.Synchronized[int], thread_count: int) -> None:
    """Assign the default CUDA device round-robin. It applies unless the `device` option has an index."""
    torch.set_num_threads(thread_count)
    with worker_counter.get_lock():
        worker_counter.value += 1
        if torch.cuda.is_available():
            torch.cuda.set_device(worker_counter.value % torch.cuda.device_count())
