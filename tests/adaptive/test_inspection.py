import pytest
import torch
from helpers import Linear, Wrapped
from torch import nn

import askvit
from askvit import InputError


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize(
    "transform", [nn.BatchNorm2d(3, affine=False, track_running_stats=False), lambda x: x - x.mean(0) / 10]
)
def test_batch_dependent_model_is_not_reliable(transform, batch_size):
    model = Linear(count=12)

    result = askvit.evaluate(Wrapped(model, transform), model.data, eps=0.01, batch_size=batch_size)

    assert any("other images in its batch" in warning for warning in result.warnings)
    assert not result.reliable


def test_batch_statistics_of_features_are_refused():
    model = Linear(count=12)

    with pytest.raises(InputError, match="track_running_stats"):
        askvit.evaluate(nn.Sequential(model, nn.BatchNorm1d(2, track_running_stats=False)), model.data)


def test_model_that_takes_one_image_at_a_time_is_reliable():
    model = Linear(count=12)
    single_image_model = Wrapped(model, lambda images: images.view(1, 3, 6, 6))

    assert askvit.evaluate(single_image_model, model.data, eps=0.01, batch_size=1).reliable


def test_model_that_cannot_be_traced_is_not_reliable():
    def refuse_tracing(images):
        if torch.overrides.has_torch_function((images,)):
            raise TypeError("no interception")
        return images

    model = Linear(count=12)

    result = askvit.evaluate(Wrapped(model, refuse_tracing), model.data, eps=0.01)

    assert "could not be traced" in result.warnings[0]
