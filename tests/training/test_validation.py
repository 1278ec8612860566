import logging

import pytest
import torch
from helpers import Linear, make_cnn
from safetensors.torch import load_file
from training_helpers import assert_identical, read_record, train_cnn

import askvit
from askvit.options import Recipe, TrainOptions
from askvit.runtime.distributed import DistributedContext
from askvit.storage.serialization import ignore_progress
from askvit.threat_models.lp import Linf
from askvit.training import validation
from askvit.training.preparation import prepare_training_data


def make_history(accuracies):
    """`accuracies` has pairs of robust and one-step accuracy."""
    return [
        {"clean_accuracy": 0.9, "robust_accuracy": robust, "one_step_accuracy": one_step}
        for robust, one_step in accuracies
    ]


@pytest.mark.parametrize("balance", [False, True])
def test_validation_matches_closed_form(balance):
    model = Linear(4, count=400)
    eps = model.get_median_eps("linf")
    options = TrainOptions(precision="fp32")
    data = prepare_training_data(model, model.data, options, {}, ignore_progress)
    is_robust = (model.compute_distances("linf") > eps)[data.validation.rows].float()
    if balance:
        is_robust = torch.stack([is_robust[data.validation.labels == label].mean() for label in range(4)])

    metrics = validation.validate_model(data, [Linf(eps)], options, DistributedContext(), balance)

    assert metrics["clean_accuracy"] == 1
    assert metrics["robust_accuracy"] == pytest.approx(float(is_robust.mean()))


@pytest.mark.parametrize(("image_count", "expected_note_count"), [(100, 1), (1000, 0)])
def test_too_few_validation_images_are_noted(image_count, expected_note_count):
    images = torch.rand(image_count, 3, 6, 6)

    askvit.train(Linear(), (images, torch.arange(image_count) % 2), out="a", epochs=0.01, eps=0)

    assert sum("too few" in note for note in read_record("a")["notes"]) == expected_note_count


@pytest.mark.parametrize(("effective_count", "expected_index"), [(1000, 0), (36, 1)])
def test_selection_tolerance_grows_with_fewer_images(effective_count, expected_index):
    history = [{"robust_accuracy": accuracy, "effective_count": effective_count} for accuracy in (0.5, 0.46)]

    assert validation.select_best_validation(history, Recipe()) == expected_index


def test_data_summary_is_logged_once_per_run(color_directory, caplog):
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3))

    with caplog.at_level(logging.INFO, "askvit"):
        askvit.train(module, color_directory, out="a", epochs=2)

    assert len([record for record in caplog.records if record.name.startswith("askvit.data")]) == 1


@pytest.mark.parametrize(
    ("objective", "last_accuracy", "expected_index"), [("pgd", 0.47, 1), ("pgd", 0.498, 2), ("plain", 0.1, 2)]
)
def test_best_validation_is_latest_within_tolerance(objective, last_accuracy, expected_index):
    history = make_history([(0.45, 1), (0.5, 1), (last_accuracy, 1)])

    assert validation.select_best_validation(history, Recipe(objective=objective)) == expected_index


@pytest.mark.parametrize(
    ("accuracies", "image_count", "expected"),
    [
        pytest.param([(0.05, 0.7)], 1000, True, id="under half of one-step accuracy"),
        pytest.param([(0.6, 0.62), (0.4, 0.7)], 1000, True, id="below best accuracy"),
        pytest.param([(0.4, 0.55)], 1000, False, id="moderate gap"),
        pytest.param([(0.2, 0.5)], 10, False, id="too few images"),
        pytest.param([(0.4, 0.45), (0.1, 0.1)], 1000, False, id="both accuracies low"),
    ],
)
def test_detect_catastrophic_overfitting(accuracies, image_count, expected):
    assert validation.detect_catastrophic_overfitting(make_history(accuracies), image_count) == expected


def test_catastrophic_overfitting_rolls_back_with_stronger_attack(monkeypatch):
    model, data = make_cnn(count=120)
    history = make_history([(0.4, 0.45), (0.42, 0.46), (0, 1), (0.3, 0.35)])
    validated_weights = []
    weights_by_status = {}

    def validate_model(*arguments):
        validated_weights.append(model[0].weight.clone())
        return history.pop(0)

    def record_weights(status, fraction):
        weights_by_status.setdefault(status, model[0].weight.clone())

    monkeypatch.setattr(validation, "validate_model", validate_model)

    askvit.train(model, data, out="a", objective="n-fgsm", epochs=4, batch_size=32, progress=record_weights)

    (rollback_status,) = (status for status in weights_by_status if "with 3 attack steps" in status)
    assert not torch.equal(validated_weights[2], validated_weights[1])
    assert_identical(weights_by_status[rollback_status], validated_weights[1])
    assert [metrics["attack_steps"] for metrics in read_record("a")["history"]] == [1, 1, 1, 3]
    assert read_record("a")["best"] == 1
    assert_identical(load_file("a/best.safetensors")["0.weight"], validated_weights[1])
    assert_identical(load_file("a/last.safetensors")["0.weight"], validated_weights[3])


def test_disabled_guard_reports_overfitting_without_responding(monkeypatch):
    monkeypatch.setattr(validation, "detect_catastrophic_overfitting", lambda history, image_count: True)

    train_cnn("a", guard=False)

    first_metrics = read_record("a")["history"][0]
    assert first_metrics["collapsed"]
    assert first_metrics["next_attack_steps"] is None
