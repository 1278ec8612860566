import pytest
import torch

import askvit
from askvit.studies import STUDIES
from askvit.studies.request import make_plans


@pytest.mark.parametrize("name", [name for name, study in STUDIES.items() if study.figures])
def test_figure_views_apply_to_every_variant(name):
    (plan,) = make_plans(name, out="out", scale="smoke")
    variants_by_label = {variant.label: variant for variant in plan.study.variants}
    (figure,) = plan.study.figures
    for label in figure.variant_labels:
        job = plan.make_training_job(variants_by_label[label], 0)
        network = askvit.create_model(job.model_name, num_classes=10, **job.sized_switches)
        image = torch.rand(3, job.image_size, job.image_size)
        for block in figure.blocks:
            (explanation,) = askvit.explain(network, image, views=figure.views, block=block, eps=0)

            assert explanation.clean.panels, label
