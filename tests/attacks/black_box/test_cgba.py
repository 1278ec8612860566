import torch
from helpers import Linear

import askvit


def test_cgba_reaches_the_exact_distances_of_a_linear_model():
    model = Linear(3, shape=(1, 3, 4), count=20)

    result = askvit.evaluate(model, model.data, norm="l2", eps=1e-5, attacks="cgba:queries=800")

    ratios = result.attacks[0].distance / model.compute_distances("l2")
    assert ratios.min() > 0.999
    assert ratios.median() < 1.02


def test_cgba_never_exceeds_its_queries():
    model = Linear(count=5)

    result = askvit.evaluate(model, model.data, norm="l2", attacks="cgba:queries=150")

    assert result.attacks[0].queries.max() <= 150


def test_cgba_reports_no_distance_on_a_constant_function():
    images = torch.rand(3, 1, 4, 4)

    result = askvit.evaluate(
        lambda batch: [0] * len(batch), (images, torch.zeros(3).long()), norm="l2", attacks="cgba:queries=200"
    )

    assert result.attacks[0].distance.isinf().all()
