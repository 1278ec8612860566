import pytest
import torch
from helpers import Linear, Wrapped

import askvit


@pytest.mark.parametrize("scale", [1000, 0.001])
def test_pgd_is_invariant_to_logit_scale(scale):
    model = Linear()
    eps = model.get_median_eps("linf")

    result = askvit.evaluate(Wrapped(model, after=lambda logits: logits * scale), model.data, eps=eps, attacks="pgd")

    assert torch.equal(result.robust, model.compute_distances("linf") > eps)
