import pytest

from askvit.training.schedules import LR_SCHEDULES, get_ema_weight, get_eps_fraction


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("linear", {0: 0, 0.025: 0.5, 0.2: 1, 0.5: 5 / 6, 0.7: 0.5, 1: 0}),
        ("cosine", {0: 0, 0.5: 0.5, 1: 0}),
        ("step", {0.29: 1, 0.31: 0.1, 0.61: 0.01, 0.91: 0.001}),
    ],
)
def test_lr_schedule_has_known_values(name, expected):
    assert {progress: LR_SCHEDULES[name](progress) for progress in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("progress", "warmup", "expected"), [(0, 0.25, 0), (0.125, 0.25, 0.5), (0.5, 0.25, 1), (0, 0, 1)]
)
def test_eps_rises_linearly_during_warmup(progress, warmup, expected):
    assert get_eps_fraction(progress, warmup) == expected


@pytest.mark.parametrize(("progress", "expected"), [(0, 1), (0.9, 0.02)])
def test_ema_weight_falls_to_step_length_over_horizon(progress, expected):
    assert get_ema_weight(progress, progress + 0.001, horizon=0.05) == pytest.approx(expected)
