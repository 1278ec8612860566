import pytest
import torch
from helpers import Wrapped
from torch import nn
from training_helpers import assert_identical

from askvit.options import TrainOptions
from askvit.runtime.distributed import DistributedContext
from askvit.storage.serialization import ignore_progress
from askvit.training.logit_adjustment import adjust_head_bias, fit_strength
from askvit.training.preparation import prepare_training_data


def adjust_constant_model(after):
    """Return a head with the logits (2, 0) for every image, after its adjustment on classes of 9 to 1."""
    head = nn.Linear(4, 2)
    head.load_state_dict({"weight": torch.zeros(2, 4), "bias": torch.tensor([2.0, 0.0])})
    module = Wrapped(nn.Sequential(nn.Flatten(), head), after=after)
    torch.manual_seed(0)
    images_and_labels = (torch.rand(100, 1, 2, 2), (torch.arange(100) < 10).long())
    data = prepare_training_data(module, images_and_labels, TrainOptions(), {}, ignore_progress)
    adjust_head_bias(data, DistributedContext())
    return head


@pytest.mark.parametrize(("shift", "expected"), [(3, 1.5), (0, 0), (-3, 0)])
def test_strength_undoes_shift_toward_frequent_class(shift, expected):
    labels = torch.tensor([0, 0, 0, 1])
    logits = torch.eye(2)[labels] + torch.tensor([shift, 0])

    assert fit_strength(logits, labels, torch.tensor([0, 2.0])) == pytest.approx(expected)


def test_adjustment_equalizes_logits_of_constant_model():
    head = adjust_constant_model(after=lambda logits: logits)

    assert head.bias.tolist() == pytest.approx([2, 2], abs=0.1)


def test_head_that_does_not_output_logits_is_unchanged():
    head = adjust_constant_model(after=lambda logits: 2 * logits)

    assert_identical(head.bias.detach(), torch.tensor([2.0, 0.0]))
