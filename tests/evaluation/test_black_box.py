"""Evaluations of functions. A linear model's distances to its decision boundary are known exactly."""

import numpy as np
import pytest
import torch
from helpers import CLASS_COLORS, Linear, write_classes

import askvit
from askvit import InputError

MODEL = Linear(2, shape=(1, 4, 4), count=30)
EPS = MODEL.get_median_eps("linf")


def predict_labels(images):
    return MODEL(images).argmax(1).tolist()


def predict_scores(images):
    return MODEL(images).detach().numpy()


BLACK_BOX_CASES = [(predict_labels, "linf"), (predict_scores, "linf"), (predict_labels, "l2")]


def name_brightest_channel(images):
    return [["Red", "Green", "Blue"][index] for index in images.mean((2, 3)).argmax(1)]


@pytest.mark.parametrize(("function", "norm"), BLACK_BOX_CASES)
def test_the_verdict_of_a_black_box_is_the_closed_form(function, norm):
    eps = MODEL.get_median_eps(norm)

    result = askvit.evaluate(function, MODEL.data, eps=eps, norm=norm, max_queries={"linf": 2000, "l2": 12_000}[norm])

    assert torch.equal(result.robust, MODEL.compute_distances(norm) > eps)


def test_a_differentiable_function_gets_a_reliable_verdict():
    result = askvit.evaluate(lambda images: MODEL(images), MODEL.data, eps=EPS)

    assert torch.equal(result.robust, MODEL.compute_distances("linf") > EPS)
    assert result.reliable


@pytest.mark.parametrize(
    ("function", "reason"), [(predict_labels, "only labels"), (predict_scores, "scores without gradients")]
)
def test_a_black_box_result_says_why_it_is_not_reliable(function, reason):
    result = askvit.evaluate(function, MODEL.data, eps=0.5)

    assert not result.reliable
    assert len(result.warnings) == 1
    assert reason in result.warnings[0]


def test_an_exhaustive_search_on_labels_is_reliable():
    result = askvit.evaluate(predict_labels, MODEL.data, threat="corruptions:only=contrast")

    assert result.reliable


@pytest.mark.parametrize(("function", "norm"), BLACK_BOX_CASES)
def test_a_surrogate_starts_the_search(function, norm):
    eps = MODEL.get_median_eps(norm)
    expected = askvit.evaluate(MODEL, MODEL.data, eps=eps, norm=norm, attacks="pgd:loss=margin:random_start=false")

    result = askvit.evaluate(function, MODEL.data, eps=eps, norm=norm, transfer_from=MODEL, max_queries=250)

    assert result.robust_accuracy <= expected.robust_accuracy


def test_a_gradient_attack_is_still_transferred_to_a_function():
    result = askvit.evaluate(predict_labels, MODEL.data, eps=EPS, attacks="pgd", transfer_from=MODEL)

    assert result.transfer_accuracy < 1


def test_a_surrogate_may_have_classes_that_the_data_lacks():
    model = Linear(3, count=12)
    data = (model.images[model.labels < 2], model.labels[model.labels < 2])

    result = askvit.evaluate(lambda images: model(images).argmax(1), data, eps=0.5, transfer_from=model)

    assert result.robust_accuracy == 0


def test_labels_have_no_confidence():
    result = askvit.evaluate(predict_labels, MODEL.data, eps=0.5)

    assert set(result.to_dict()["per_image"]["confidence"]) == {None}


def test_a_function_never_gets_more_than_batch_size_images():
    result = askvit.evaluate(lambda images: predict_labels(images)[0], MODEL.data, eps=0, batch_size=1)

    assert result.clean_accuracy == 1


def test_a_score_attack_refuses_labels():
    with pytest.raises(InputError, match="returns only labels"):
        askvit.evaluate(predict_labels, MODEL.data, attacks="square")


@pytest.mark.parametrize(
    "function",
    [
        lambda images: np.array(predict_labels(images), float),
        lambda images: list(map(str, predict_labels(images))),
        lambda images: np.eye(2)[predict_labels(images)],
    ],
)
def test_labels_may_be_floats_digits_or_one_hot_rows(function):
    result = askvit.evaluate(function, MODEL.data, eps=0.5)

    assert result.clean_accuracy == 1
    assert "only labels" in result.warnings[0]


def test_class_names_match_those_of_the_data(tmp_path):
    result = askvit.evaluate(name_brightest_channel, write_classes(tmp_path, CLASS_COLORS), eps=0)

    assert result.clean_accuracy == 1


def test_a_label_outside_the_classes_is_wrong():
    def relabel_class_zero(images):
        return [label or 7 for label in predict_labels(images)]

    result = askvit.evaluate(relabel_class_zero, MODEL.data, eps=0)

    assert torch.equal(result.clean, MODEL.labels != 0)


def test_unknown_class_names_are_refused():
    with pytest.raises(InputError, match=r"returns 'cat'.*classes"):
        askvit.evaluate(lambda images: ["cat"] * len(images), MODEL.data)


def test_one_probability_for_each_image_is_refused():
    with pytest.raises(InputError, match="probability or a logit"):
        askvit.evaluate(lambda images: images.mean((1, 2, 3)).numpy(), MODEL.data)


def test_predict_needs_no_class_list(tmp_path):
    predictions = askvit.predict(name_brightest_channel, write_classes(tmp_path, CLASS_COLORS, count=1))

    assert [prediction.class_name for prediction in predictions] == ["Blue", "Green", "Red"]
