import pytest
import torch

from askvit.attacks.gradient.fab import project_onto_hyperplane
from askvit.threat_models.lp import L2, Linf


@pytest.mark.parametrize("threat", [Linf(0.1), L2(1)], ids=str)
def test_projection_reaches_hyperplane_within_pixel_range(threat):
    generator = torch.Generator().manual_seed(1)
    images = (torch.rand(16, 3, 7, 5, generator=generator) * 1.4 - 0.2).clamp(0, 1)
    normal = torch.randn(images.shape, generator=generator)
    offset = torch.linspace(-20, 20, len(images))

    delta = project_onto_hyperplane(threat, images, normal, offset)

    torch.testing.assert_close((delta * normal).sum((1, 2, 3)), -offset, atol=1e-2, rtol=0)
    torch.testing.assert_close(images + delta, (images + delta).clamp(0, 1), atol=1e-6, rtol=0)
