import json
import shlex
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Linear
from torch import nn

import askvit
from askvit import InputError
from askvit.cli import main
from askvit.report.audit import read_audit_overview

MODEL = f"{__file__}:Brightness"
# Under Linf 0.1, the images of brightness 0.2 and 0.8 are robust, 0.45 is broken, and 0.3 is misclassified.
BRIGHTNESS = torch.tensor([0.2] * 30 + [0.45] * 20 + [0.8] * 40 + [0.3] * 10)
LABELS = torch.tensor([0] * 50 + [1] * 50)
IMAGES = BRIGHTNESS.view(-1, 1, 1, 1) + 0.02 * torch.rand(100, 1, 4, 4, generator=torch.Generator().manual_seed(0))
DATA = (IMAGES, LABELS)
THREATS = "linf:eps=0.1,l2:eps=0.01"


class Clock:
    """Advances only while a model runs."""

    seconds = 0.0
    seconds_per_image = 0.0

    @classmethod
    def advance(cls, image_count):
        cls.seconds += cls.seconds_per_image * image_count


class Brightness(nn.Module):
    def forward(self, images):
        Clock.advance(len(images))
        brightness = images.mean((1, 2, 3))
        return torch.stack([0.5 - brightness, brightness - 0.5], dim=1)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(Clock, "seconds", 0.0)
    monkeypatch.setattr(Clock, "seconds_per_image", 0.01)
    monkeypatch.setattr(time, "monotonic", lambda: Clock.seconds)
    return Clock


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("audit")
    askvit.audit(Brightness(), DATA, threat=THREATS, out=output_directory)
    return output_directory


def resume_audit(directory, **arguments):
    return askvit.audit(Brightness(), DATA, threat=THREATS, out=directory, **arguments)


def slow_down_evaluation(clock):
    """Return a progress callback that makes the model far slower once the pilots have measured it."""

    def update_progress(description, fraction):
        if description.startswith("Evaluating linf"):
            clock.seconds_per_image = 0.2

    return update_progress


def test_accuracies_are_exact_on_all_images(directory):
    assert resume_audit(directory).accuracies == {"clean": 0.9, "linf": 0.7, "l2": 0.9}


def test_finished_audit_attacks_nothing_again(directory):
    descriptions = []

    resume_audit(directory, progress=lambda description, fraction: descriptions.append(description))

    assert set(descriptions) <= {"Reading images"}


@pytest.mark.parametrize(
    ("requirements", "expected"),
    [
        ({"require_clean": 0.8}, {"clean": True}),
        ({"require_clean": 0.85}, {"clean": False}),
        ({"require_robust": 0.65}, {"linf": False, "l2": True}),
        ({"require_robust": "0.85,linf=0.6"}, {"linf": True, "l2": False}),
        ({"require_class_robust": {"linf": 0.5}}, {"linf": False}),
    ],
    ids=str,
)
def test_gates_compare_lower_bound(directory, requirements, expected):
    gates = resume_audit(directory, **requirements).gates

    assert {gate["name"]: gate["passed"] for gate in gates} == expected


def test_report_opens_with_decision_and_weakest_threat(directory):
    resume_audit(directory, require_robust=0.65)

    page = (directory / "report.html").read_text()

    decision_index = page.index("Failed: 1 of 2 requirements not met.")
    assert decision_index < page.index("The weakest threat is a small change to every pixel") < page.index("<h2")


def test_audits_are_compared_by_threat_model(directory):
    table = askvit.compare(directory, directory, labels=["a", "b"]).paper

    assert table.header[3:] == ["Clean", "Linf 0.1 (25.5/255)", "L2 0.01"]
    assert table.rows[1][3:] == ["90.0", "70.0", "90.0"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"seed": 1}, "an audit with other seed"),
        ({"threat": "linf"}, "an audit with other threat"),
        ({"first": 60}, "an audit with other data"),
        ({"mean": "0.1", "std": "1"}, "holds an audit"),
        ({"require_robust": "patch=0.1"}, "Unknown audited threat model 'patch'"),
        ({"require_robust": "linf=40"}, "Did you mean 0.4"),
        ({"require_robust": "0,4"}, "must be one fraction"),
        ({"threat": "l2", "eps": 0.1}, "does not list"),
        ({"threat": "linf:eps=0"}, "must be above 0"),
        ({"norm": "l2"}, "only names the norm"),
        ({"target": 0}, "Remove target"),
        ({"minutes": 0}, "above 0"),
    ],
    ids=str,
)
def test_invalid_arguments_are_refused(directory, overrides, message):
    with pytest.raises(InputError, match=message):
        askvit.audit(Brightness(), DATA, **{"threat": THREATS, "out": directory} | overrides)


def test_evaluation_does_not_overwrite_audit_report(directory):
    with pytest.raises(InputError, match="holds an audit"):
        askvit.evaluate(Brightness(), DATA, eps=0, out=directory)


def test_audit_does_not_overwrite_evaluation_report(directory):
    with pytest.raises(InputError, match="holds an evaluation"):
        resume_audit(directory / "linf")


def test_slow_model_gets_sample_at_full_strength_within_time_limit(clock):
    model = Linear(count=300)
    model.register_forward_pre_hook(lambda module, inputs: clock.advance(len(inputs[0])))
    eps = model.get_median_eps("linf")
    is_robust = model.compute_distances("linf") > eps
    clock.seconds = 0.0

    result = askvit.audit(model, model.data, threat="linf", eps=eps, minutes=1).results["linf"]

    assert clock.seconds <= 60
    assert 0 < result["images"] < 300
    assert result["per_image"]["standing"] == is_robust[result["per_image"]["row"]].int().tolist()


def test_threat_model_without_time_is_not_tested_and_fails_its_gate(clock):
    clock.seconds_per_image = 1.0

    audit = askvit.audit(Brightness(), (IMAGES[:30], LABELS[:30]), threat="linf", minutes=2, require_robust=0)

    assert clock.seconds <= 120
    assert "Not one image" in audit.not_tested["linf"]
    assert not audit.passed


def test_timed_out_sample_is_not_reported_and_resumes_with_its_size(clock):
    arguments = {"threat": "linf:eps=0.1", "out": "out", "minutes": 0.5, "batch_size": 8}
    first_audit = askvit.audit(Brightness(), DATA, progress=slow_down_evaluation(clock), **arguments)
    stored_size = json.loads(Path("out/audit.json").read_text())["evaluations"][1]["images"]
    clock.seconds_per_image = 1e-6

    second_audit = askvit.audit(Brightness(), DATA, **arguments)

    assert "timed out" in first_audit.not_tested["linf"]
    assert second_audit.results["linf"]["images"] == stored_size < 100


def test_command_exits_with_status_1_and_suggests_command_that_finishes_audit():
    np.savez("data.npz", images=IMAGES.numpy(), labels=LABELS.numpy())
    flags = ["--data", "data.npz", "--threat", "linf:eps=0.1", "--seed", "3", "--require-robust", "0.5", "--out", "a b"]
    with pytest.raises(SystemExit, match="1"):
        main(["audit", MODEL, *flags, "--minutes", "1e-9"])

    main(shlex.split(read_audit_overview(Path("a b")).next_steps[0].command)[1:])

    assert "Passed: 1 of 1 requirements met." in Path("a b/report.html").read_text()
