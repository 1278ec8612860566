from types import SimpleNamespace

import pytest
import torch
from helpers import Linear, Wrapped

import askvit
from askvit import InputError

OUTPUT_FORMATS = {
    "tuple": lambda logits: (logits, None),
    "mapping": lambda logits: {"logits": logits, "aux": -logits},
    "attribute": lambda logits: SimpleNamespace(logits=logits),
    "single_logit": lambda logits: logits[:, 1] - logits[:, 0],
    "single_logit_column": lambda logits: logits[:, 1:] - logits[:, :1],
    "squeezed": lambda logits: logits.squeeze(),
}


@pytest.mark.parametrize("format_output", OUTPUT_FORMATS.values(), ids=OUTPUT_FORMATS)
def test_every_output_format_gives_exact_robust_set(format_output):
    model = Linear(count=21)
    eps = model.get_median_eps("linf")

    result = askvit.evaluate(Wrapped(model, after=format_output), model.data, eps=eps, attacks="pgd")

    assert result.clean.all()
    assert torch.equal(result.robust, model.compute_distances("linf") > eps)


def test_mapping_without_logits_key_is_refused():
    model = Linear(count=4)

    with pytest.raises(InputError, match="'a', 'b'"):
        askvit.evaluate(Wrapped(model, after=lambda logits: {"a": logits, "b": logits}), model.data, eps=0.1)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_single_probability_is_refused(shape):
    model = Linear(count=4)
    sigmoid_model = Wrapped(model, after=lambda logits: (logits[:, 1:] - logits[:, :1]).sigmoid().view(shape))

    with pytest.raises(InputError, match="sigmoid"):
        askvit.evaluate(sigmoid_model, model.data)


def test_nan_logits_are_never_correct():
    model = Linear(count=20)

    result = askvit.evaluate(Wrapped(model, after=lambda logits: logits * torch.nan), model.data, eps=0.01)

    assert not result.clean.any()
    assert any("NaN" in warning for warning in result.warnings)
