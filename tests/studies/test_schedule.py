import signal
import time
from pathlib import Path

import pytest

from askvit import InputError
from askvit.storage.serialization import ignore_progress
from askvit.studies.jobs import Job
from askvit.studies.schedule import run_jobs
from askvit.training.signals import defer_signals

TIMEOUT_SECONDS = 120


class FakeJob(Job):
    """Reports two phases, each of which runs from 0 to 1."""

    def is_done(self):
        return False

    def run(self, device, progress):
        for phase in ("First phase", "Second phase"):
            progress(phase, 0)
            progress(phase, 1)


class SlowCheckpointJob(FakeJob):
    """Runs until it receives a signal, and then writes the signal's number after a delay."""

    def run(self, device, progress):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        with defer_signals() as signals:
            self.directory.touch()
            while time.monotonic() < deadline and not signals:
                time.sleep(0.05)
            time.sleep(0.5)
            self.directory.write_text(str(signals[0]))


class FailingJob(FakeJob):
    """Fails once the job named "slow" has started."""

    def run(self, device, progress):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline and not Path("slow").exists():
            time.sleep(0.05)
        raise InputError("The job failed.")


def test_progress_counts_finished_jobs_across_phases():
    fractions = []

    run_jobs([FakeJob(Path("a")), FakeJob(Path("b"))], 1, "cpu", lambda _, fraction: fractions.append(fraction))

    assert fractions == [0] * 4 + [0.5] * 4


def test_failed_job_terminates_other_workers_after_their_checkpoints(monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)  # the workers import this module to unpickle the jobs
    jobs = [SlowCheckpointJob(Path("slow")), FailingJob(Path("failing"))]

    with pytest.raises(InputError, match="The job failed"):
        run_jobs(jobs, 2, "cpu", ignore_progress)

    assert Path("slow").read_text() == str(signal.SIGTERM)
