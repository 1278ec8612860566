import pytest
import torch

from askvit.certification.procedures import certify_labels
from askvit.certification.statistics import Analysis, plan_analyses


def certify_probabilities(probabilities, radii, analyses):
    """Certify images whose votes are for the label with `probabilities`, at sigma=1."""
    generator = torch.Generator().manual_seed(0)

    def sample_label_votes(rows, sample_count):
        counts = torch.full_like(probabilities[rows], sample_count)
        return torch.binomial(counts, probabilities[rows], generator=generator).long()

    return certify_labels(sample_label_votes, len(probabilities), 1.0, radii, analyses)


def make_probabilities(true_radius, image_count):
    return torch.special.ndtr(torch.full((image_count,), true_radius, dtype=torch.float64))


@pytest.mark.parametrize(("label_votes", "expected_radius"), [(100_000, 3.8115), (99_000, 2.29), (50_000, 0), (0, 0)])
def test_fixed_sample_radius_is_that_of_cohen_et_al(label_votes, expected_radius):
    (analysis,) = plan_analyses(100_000, 0.001, early_stop=False)

    radius = analysis.compute_radius(torch.tensor([label_votes]), sigma=1)

    assert float(radius) == pytest.approx(expected_radius, abs=5e-5)


@pytest.mark.parametrize("max_sample_count", [1, 32, 33, 49, 1000, 50_000])
def test_analyses_spend_exactly_alpha(max_sample_count):
    assert sum(analysis.alpha for analysis in plan_analyses(max_sample_count, 0.01)) == pytest.approx(0.01)


@pytest.mark.parametrize("max_sample_count", [1, 32, 33, 49, 1000, 50_000])
def test_sample_counts_rise_to_maximum(max_sample_count):
    sample_counts = [analysis.sample_count for analysis in plan_analyses(max_sample_count, 0.01)]

    assert sample_counts == sorted({*sample_counts[:-1], max_sample_count})


def test_radius_exceeds_true_one_with_probability_below_alpha():
    radii = torch.linspace(0, 2, 201).tolist()  # so dense that sampling continues to the last analysis

    certificates = certify_probabilities(make_probabilities(1.0, 1000), radii, plan_analyses(50_000, 0.1))

    assert 0.03 < (certificates.radius > 1).double().mean() <= 0.1


def test_radius_well_below_true_one_is_certified():
    certificates = certify_probabilities(make_probabilities(1.1, 300), [1.0], plan_analyses(50_000, 0.001))

    assert (certificates.radius > 1).double().mean() > 0.9


@pytest.mark.parametrize(("probability", "expected_sample_count"), [(0.0, 32), (1.0, 69)])
def test_unanimous_votes_stop_early(probability, expected_sample_count):
    certificates = certify_probabilities(torch.tensor([probability]), [1.0], plan_analyses(50_000, 0.001))

    assert int(certificates.sample_counts) == expected_sample_count


@pytest.mark.parametrize(("votes", "is_expected"), [([11, 0, 0], True), ([10, 0, 0], False), ([0, 0, 0], False)])
def test_majority_needs_two_sided_significance(votes, is_expected):
    assert bool(Analysis(sum(votes), 0.001).is_majority_significant(torch.tensor([votes]))) is is_expected
