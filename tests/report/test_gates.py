import pytest

from askvit.report.gates import Requirement, check_requirement

CORRUPTION_RESULT = {
    "threat": {"norm": "corruptions", "eps": 5},
    "transfer_from": None,
    "warnings": [],
    "reliable": True,
    "robust_accuracy": 0.3,
    "robust_accuracy_interval": [0.25, 0.35],
    "corruptions": {"mean_accuracy": 0.7, "mean_accuracy_interval": [0.65, 0.75]},
}


@pytest.mark.parametrize("is_mean", [False, True])
def test_only_requirement_on_mean_ignores_worst_corruption(is_mean):
    gate = check_requirement(Requirement("corruptions", 0.6, is_mean=is_mean), {}, CORRUPTION_RESULT)

    assert gate["passed"] == is_mean


def test_clean_requirement_fails_on_warning():
    result = CORRUPTION_RESULT | {"warnings": ["These images are from the training split."]}

    assert not check_requirement(Requirement("clean", 0.0), {}, result)["passed"]
