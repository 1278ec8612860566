"""Runs that are interrupted, killed or out of disk space."""

import errno
import os
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
from helpers import TINY_SWITCHES, make_cnn
from training_helpers import assert_identical, read_outcome, read_record, train_cnn

import askvit
from askvit import InputError
from askvit.storage.locking import lock_directory
from askvit.training.checkpoint import CHECKPOINT_FILE

KILL_SCRIPT = """
import os, random, signal, time
from pathlib import Path
import torch
from training_helpers import read_outcome, train_cnn
from askvit.training.checkpoint import is_finished

torch.set_num_threads(1)  # forking requires a single thread
train_cnn("warm-up", epochs=1)
start_time = time.monotonic()
train_cnn("expected", epochs=3, objective="n-fgsm")
max_delay = 0.75 * (time.monotonic() - start_time)
rng = random.Random(0)
kill_count = 0
run_index = 0
while kill_count < 20:
    directory = Path(f"run{run_index}")
    if not (child_pid := os.fork()):
        train_cnn(directory, epochs=3, objective="n-fgsm")
        os._exit(0)
    time.sleep(rng.uniform(0, max_delay))
    os.kill(child_pid, signal.SIGKILL)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    assert exit_code in (0, -signal.SIGKILL)
    kill_count += exit_code != 0
    if is_finished(directory):
        assert read_outcome(directory) == read_outcome("expected")
        run_index += 1
train_cnn(f"run{run_index}", epochs=3, objective="n-fgsm")
assert read_outcome(f"run{run_index}") == read_outcome("expected")
"""


def make_interrupter(min_fraction):
    def raise_sigint(status, fraction):
        if fraction >= min_fraction and status.startswith(("Training", "Epoch", "Resuming")):
            signal.raise_signal(signal.SIGINT)

    return raise_sigint


def interrupt_run(out, min_fraction):
    with pytest.raises(KeyboardInterrupt):
        train_cnn(out, progress=make_interrupter(min_fraction))


def load_checkpoint(directory):
    return torch.load(Path(directory, CHECKPOINT_FILE), weights_only=True)


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """A shell's background jobs start with SIGINT ignored."""
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, original_handler)


@pytest.fixture(scope="module")
def expected_outcome(tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    train_cnn(directory)
    return read_outcome(directory)


def test_checkpoint_is_independent_of_earlier_interruptions():
    interrupt_run("once", 0.8)
    for fraction in (0.1, 0.5, 0.8):
        interrupt_run("repeatedly", fraction)

    expected = load_checkpoint("once")
    checkpoint = load_checkpoint("repeatedly")
    assert checkpoint["course"]["step"] == expected["course"]["step"]
    assert checkpoint["course"]["losses"] == expected["course"]["losses"]
    for key in ("learner", "best", "last"):
        assert_identical(checkpoint[key], expected[key])


def test_resumed_run_equals_uninterrupted_run(expected_outcome):
    interrupt_run("a", 0.6)

    train_cnn("a")

    assert read_outcome("a") == expected_outcome
    assert {path.suffix for path in Path("a").iterdir()} == {".json", ".safetensors", ".html"}


def test_module_interrupted_in_place_resumes_with_initial_lr(expected_outcome):
    model, data = make_cnn(count=60)
    with pytest.raises(KeyboardInterrupt):
        askvit.train(model, data, out="a", epochs=2, ema=0.2, progress=make_interrupter(0.6))

    askvit.train(model, data, out="a", epochs=2, ema=0.2)

    assert read_outcome("a") == expected_outcome


def test_resuming_with_other_options_is_rejected():
    interrupt_run("a", 0.1)

    with pytest.raises(InputError, match="unfinished run with other eps and lr"):
        train_cnn("a", lr=0.1, eps=0.2)


def test_resuming_with_other_data_is_rejected():
    interrupt_run("a", 0.1)

    with pytest.raises(InputError, match="other data"):
        askvit.train(*make_cnn(count=61), out="a", epochs=2, ema=0.2)


def test_resuming_locked_directory_is_rejected():
    interrupt_run("a", 0.1)

    with lock_directory(Path("a")), pytest.raises(InputError, match=r"[Aa]nother process"):
        train_cnn("a")


def test_resuming_allows_other_machine_options():
    interrupt_run("a", 0.1)

    train_cnn("a", accumulate=2)

    assert read_record("a")["finished"]


def test_corrupt_checkpoint_is_reported_with_recovery_step():
    Path("a").mkdir()
    Path("a", CHECKPOINT_FILE).write_bytes(b"truncated")

    with pytest.raises(InputError, match=r"is corrupt.* with model='a' and another out"):
        train_cnn("a")


def test_default_directory_is_reused_until_run_finishes():
    interrupt_run(None, 0.1)
    (directory,) = Path("runs").iterdir()

    assert train_cnn(None).metadata.name == str(directory)
    assert train_cnn(None).metadata.name != str(directory)


def test_run_resumes_after_full_disk_at_any_write(monkeypatch):
    options = {"eps": 0, "ema": 0, "batch_size": 22}
    train_cnn("expected", **options)
    for failing_index in range(12):  # two saves of six files
        call_indices = count()

        def fail_fsync(descriptor, call_indices=call_indices, failing_index=failing_index):
            if next(call_indices) >= failing_index:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
            patch.setattr(os, "fsync", fail_fsync)
            train_cnn(f"run{failing_index}", **options)
        train_cnn(f"run{failing_index}", **options)

        assert read_outcome(f"run{failing_index}") == read_outcome("expected")


def test_run_survives_twenty_kills_at_random_times():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}

    process = subprocess.run([sys.executable, "-c", KILL_SCRIPT], env=environment, capture_output=True, text=True)

    assert process.returncode == 0, process.stderr


def test_sigterm_saves_checkpoint_before_exit(color_directory):
    switches = [f"--switch={name}={value}" for name, value in TINY_SWITCHES.items()]
    command = [
        sys.executable,
        "-m",
        "askvit",
        "train",
        "--data",
        color_directory,
        "--minutes",
        "9",
        "--out",
        "a",
        *switches,
    ]

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Training"))
        process.terminate()
        assert "The same command resumes" in process.stderr.read()

    assert process.returncode == -signal.SIGTERM
    assert load_checkpoint("a")["course"]["step"] > 0
