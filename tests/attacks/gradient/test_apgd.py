import pytest

from askvit.attacks.gradient.apgd import get_checkpoints


@pytest.mark.parametrize(("steps", "expected"), [(100, [22, 41, 57, 70, 80, 87, 93, 99]), (50, [11, 21, 30, 38, 45])])
def test_checkpoints_follow_original_schedule(steps, expected):
    assert list(get_checkpoints(steps)) == expected
