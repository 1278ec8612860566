import copy

import pytest
import torch
from helpers import Linear

import askvit
from askvit.attacks.black_box.rgf import compute_optimal_lambda


@pytest.mark.parametrize(
    ("cosine", "dimension", "subspace", "expected"),
    [
        (0.1, 3072, None, 0.014492),
        (0.02, 150_528, None, 0.024756),
        (0.02, 299 * 299 * 3, 7500, 0.014142),
        (0.01, 3072, None, 0),
        (0.2, 3072, None, 1),
    ],
)
def test_optimal_lambda_matches_known_values(cosine, dimension, subspace, expected):
    optimal_lambda = compute_optimal_lambda(torch.tensor(cosine), 50, dimension, subspace)

    assert float(optimal_lambda) == pytest.approx(expected, abs=1e-6)


def test_informative_prior_reduces_query_count():
    model = Linear(3, count=30, shape=(3, 12, 12))
    prior = copy.deepcopy(model)
    prior.weight.data += torch.randn(prior.weight.shape, generator=torch.Generator().manual_seed(1))

    rgf, prgf = askvit.evaluate(model, model.data, eps=0.1, attacks="rgf,prgf", prior=prior).attacks

    assert rgf.broken.all()
    assert prgf.broken.all()
    assert prgf.queries.sum() < rgf.queries.sum() / 3
