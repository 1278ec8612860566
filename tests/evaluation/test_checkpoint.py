import json
from pathlib import Path

import pytest
import torch
from helpers import Linear, Wrapped

import askvit
from askvit import InputError

MODEL = Linear(count=20)
OTHER_MODEL = Linear(count=20, seed=1)
OPTIONS = {"eps": 0.01, "attacks": "fgsm", "out": "out"}


def read_files():
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path("out").iterdir()}


@pytest.fixture
def finished_files(scratch_directory):
    askvit.evaluate(MODEL, MODEL.data, **OPTIONS)
    return read_files()


@pytest.mark.parametrize(
    ("model", "options"),
    [(MODEL, {"mean": "0.5,0.5,0.5", "std": "0.1,0.1,0.1"}), (Wrapped(MODEL, torch.tanh), {})],
    ids=["normalization", "wrapper"],
)
def test_same_weights_with_other_function_are_refused(finished_files, model, options):
    with pytest.raises(InputError, match="same weights but other outputs"):
        askvit.evaluate(model, MODEL.data, **OPTIONS, **options)

    assert read_files() == finished_files


def test_repeated_evaluation_leaves_result_untouched(finished_files):
    askvit.evaluate(MODEL, MODEL.data, batch_size=3, **OPTIONS)

    assert read_files() == finished_files


def test_result_without_sample_logits_is_not_overwritten(finished_files):
    record = json.loads(Path("out/result.json").read_text())
    del record["sample_logits"]
    Path("out/result.json").write_text(json.dumps(record))

    with pytest.raises(InputError, match="never overwritten"):
        askvit.evaluate(Wrapped(MODEL, after=torch.neg), MODEL.data, **OPTIONS)

    assert json.loads(Path("out/result.json").read_text()) == record


def test_concurrent_evaluation_is_refused():
    errors = []

    def start_second_evaluation(description, fraction):
        if description == "Evaluating" and not errors:
            with pytest.raises(InputError) as error:
                askvit.evaluate(MODEL, MODEL.data, **OPTIONS | {"eps": 0.02})
            errors.append(str(error.value))

    askvit.evaluate(MODEL, MODEL.data, progress=start_second_evaluation, **OPTIONS)

    assert "Another process" in errors[0]
    assert json.loads(Path("out/result.json").read_text())["threat"]["eps"] == 0.01


@pytest.mark.parametrize(
    ("model", "data", "options", "expected"),
    [
        (MODEL, MODEL.data, {"eps": 0.02}, "other threat"),
        (OTHER_MODEL, MODEL.data, {}, "other weights"),
        (MODEL, OTHER_MODEL.data, {}, "other data"),
    ],
    ids=["threat", "weights", "data"],
)
def test_result_is_not_overwritten_by_other_setup(finished_files, model, data, options, expected):
    with pytest.raises(InputError, match=f"a result with {expected}"):
        askvit.evaluate(model, data, **OPTIONS | options)

    assert read_files() == finished_files
