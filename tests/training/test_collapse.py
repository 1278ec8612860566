import pytest
import torch
from helpers import Wrapped, make_cnn
from training_helpers import assert_identical, read_record

import askvit
from askvit import InputError
from askvit.options import Recipe
from askvit.training import validation


def make_constant_model():
    network, data = make_cnn(count=20)
    return Wrapped(network, after=lambda logits: logits + torch.tensor([1e3, 0, 0, 0])), data


def test_model_that_always_predicts_one_class_is_an_error():
    with pytest.raises(InputError, match="predicted a single class at every validation"):
        askvit.train(*make_constant_model(), out="a", epochs=3, eps=0)


@pytest.mark.parametrize("options", [{"epochs": 1}, {"epochs": 3, "guard": False}])
def test_collapse_is_only_reported_in_short_or_unguarded_run(options):
    statuses = []

    askvit.train(*make_constant_model(), out="a", eps=0, progress=lambda status, _: statuses.append(status), **options)

    assert "predicts a single class" in statuses[-1]


def test_collapsed_weights_are_not_selected_despite_higher_accuracy():
    history = [{"robust_accuracy": 0.3, "single_class": False}, {"robust_accuracy": 0.5, "single_class": True}]

    assert validation.select_best_validation(history, Recipe()) == 0


@pytest.mark.parametrize(("collapses", "expected_index"), [([False, True, True, False], 1), ([True] * 3 + [False], 0)])
def test_collapse_rolls_back_with_half_the_lr(collapses, expected_index, monkeypatch):
    model, data = make_cnn(count=20)
    weights = [model[0].weight.clone()]  # initially, and at each validation
    weights_by_status = {}

    def validate_model(*arguments):
        weights.append(model[0].weight.clone())
        return dict.fromkeys(validation.ACCURACY_NAMES, 0.5) | {"single_class": collapses[len(weights) - 2]}

    def record_weights(status, fraction):
        weights_by_status.setdefault(status, model[0].weight.clone())

    monkeypatch.setattr(validation, "validate_model", validate_model)

    askvit.train(model, data, out="a", epochs=4, lr=0.01, progress=record_weights)

    (rollback_status,) = (status for status in weights_by_status if "learning rate of 0.005" in status)
    assert_identical(weights_by_status[rollback_status], weights[expected_index])
    assert read_record("a")["best"] == 3
