import pytest

from askvit.report.statistics import compute_mcnemar_p_value, compute_wilson_interval


@pytest.mark.parametrize(("counts", "expected"), [((10, 2), 0.0386), ((2, 10), 0.0386), ((0, 0), 1), ((3, 3), 1)])
def test_mcnemar_p_value_matches_known_value(counts, expected):
    assert compute_mcnemar_p_value(*counts) == pytest.approx(expected, abs=5e-5)


def test_wilson_interval_matches_known_value():
    assert compute_wilson_interval(50, 100) == pytest.approx((0.4038, 0.5962), abs=5e-5)
