from functools import partial

import pytest
import torch
from training_helpers import read_outcome, read_record, train_cnn

from askvit import InputError
from askvit.training import compilation

OPTIONS = {"epochs": 1, "eps": 0, "precision": "fp32"}


@pytest.fixture
def missing_compiler(monkeypatch):
    def fail_compilation(graph, inputs):
        raise OSError("no C++ compiler")

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=fail_compilation))


def test_explicit_compilation_reports_cause_of_failure(missing_compiler):
    with pytest.raises(InputError, match=r"compile=True failed with OSError: no C\+\+ compiler"):
        train_cnn("a", compile=True, **OPTIONS)


def test_automatic_compilation_logs_failure_and_trains_in_eager_mode(missing_compiler, monkeypatch, caplog):
    train_cnn("eager", **OPTIONS)
    monkeypatch.setitem(compilation.MIN_ACTIVATIONS_TO_COMPILE, "cpu", 0)

    train_cnn("fallback", **OPTIONS)

    assert "eager mode. OSError: no C++ compiler" in caplog.text
    assert not read_record("fallback")["config"]["compile"]
    assert read_outcome("fallback") == read_outcome("eager")


def test_compiled_run_matches_eager_run(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))

    eager_model = train_cnn("eager", **OPTIONS)
    compiled_model = train_cnn("compiled", compile=True, **OPTIONS)

    assert read_record("compiled")["config"]["compile"]
    torch.testing.assert_close(compiled_model.state_dict(), eager_model.state_dict())
