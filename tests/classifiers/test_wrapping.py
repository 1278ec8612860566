import pytest
import torch
from helpers import Linear, Wrapped
from torch import nn

import askvit
from askvit import InputError
from askvit.classifiers.wrapping import wrap_classifier


def count_classes(module, images):
    with wrap_classifier(module, images) as classifier:
        return classifier.num_classes


def test_inference_mode_and_autocast_of_caller_do_not_change_result():
    model = Linear(count=40)
    eps = model.get_median_eps("linf")

    with torch.inference_mode(), torch.autocast("cpu"):
        result = askvit.evaluate(model, (model.images.clone(), model.labels.clone()), eps=eps)

    assert torch.equal(result.robust, model.compute_distances("linf") > eps)


def test_model_that_modifies_its_input_gets_exact_robust_set():
    model = Linear(count=40)
    eps = model.get_median_eps("linf")

    result = askvit.evaluate(Wrapped(model, before=lambda images: images.sub_(0.5) + 0.5), model.data, eps=eps)

    assert torch.equal(result.robust, model.compute_distances("linf") > eps)


def test_module_runs_in_full_precision():
    model = Linear(count=1)

    with wrap_classifier(model, model.images):
        assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"


def test_batch_norm_without_running_statistics_is_named():
    model = Linear(count=2)

    with pytest.raises(InputError, match=r"layer '1'.*track_running_stats"):
        count_classes(nn.Sequential(model, nn.BatchNorm1d(2, track_running_stats=False)), model.images)


def test_other_value_error_is_not_attributed_to_batch_norm():
    def raise_error(logits):
        raise ValueError("Expected more than 1 value per channel")

    model = Linear(count=2)

    with pytest.raises(ValueError, match=r"^Expected more"):
        count_classes(Wrapped(nn.Sequential(model, nn.BatchNorm1d(2)), after=raise_error), model.images)


def test_wrong_input_shape_suggests_image_size():
    with pytest.raises(InputError, match=r"\(3, 5, 5\).*image_size"):
        count_classes(Linear(count=1), torch.rand(1, 3, 5, 5))
