import pytest
import torch

from askvit.attacks.gradient.ascent import AscentStep, make_cosine_schedule, run_projected_ascent
from askvit.attacks.state import ActiveSet
from askvit.threat_models.lp import L2, Linf


def make_active_set(start, center, device="cpu"):
    shape = (2, 1, 2, 2)
    return ActiveSet(x=torch.full(shape, start, device=device), clean=torch.full(shape, center, device=device))


@pytest.mark.parametrize(("step_count", "expected_value"), [(1, 0.55), (4, 0.7)])
def test_ascent_is_projected_around_center(step_count, expected_value):
    active = make_active_set(start=0.5, center=0.6)

    run_projected_ascent(active, [AscentStep(Linf(0.1), 0.05)] * step_count, lambda _: torch.ones_like(active.x))

    torch.testing.assert_close(active.x, torch.full_like(active.x, expected_value))


@pytest.mark.parametrize("threat_class", [Linf, L2])
def test_ascent_with_tensor_eps_needs_no_host_synchronization(threat_class):
    active = make_active_set(start=0.5, center=0.5, device="meta")  # reading a meta tensor's value raises
    eps = torch.full((), 0.1, device="meta")

    run_projected_ascent(active, [AscentStep(threat_class(eps), eps)] * 2, lambda _: torch.ones_like(active.x))

    assert active.x.shape == (2, 1, 2, 2)


def test_ascent_ends_when_no_image_remains():
    active = make_active_set(start=0.5, center=0.5)
    step_indices = []

    def remove_first_image(step_index):
        step_indices.append(step_index)
        active.remove(torch.arange(len(active)) == 0)
        return torch.ones_like(active.x)

    run_projected_ascent(active, [AscentStep(Linf(0.1), 0.05)] * 5, remove_first_image)

    assert step_indices == [0, 1]


def test_cosine_schedule_decays_step_size():
    schedule = make_cosine_schedule(Linf(0.1), 3, initial_step_size=2)

    assert [step.size for step in schedule] == pytest.approx([0.2, 0.15, 0.05])


def test_cosine_schedule_shrinks_relaxed_eps():
    schedule = make_cosine_schedule(Linf(0.1), 5, initial_step_size=2, relaxation=0.3)

    assert [step.threat.eps for step in schedule] == pytest.approx([0.13, 0.12, 0.11, 0.1, 0.1])
