"""The two procedures of randomized smoothing, PREDICT and CERTIFY, each of which stops when an image is decided."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.certification.statistics import Analysis, estimate_attainable_radius, plan_analyses
from askvit.certification.voting import NoisyImages, count_votes
from askvit.classifiers.module import ModuleClassifier

ABSTAIN = -1

# Takes the rows (K,) of the undecided images and a sample count, and returns that many new votes for each label (K,).
type LabelVoteSampler = Callable[[Tensor, int], Tensor]


@dataclass(frozen=True)
class SmoothedPredictions:
    labels: Tensor  # (N,) the class, or `ABSTAIN`
    vote_fractions: Tensor  # (N, num_classes)


@dataclass(frozen=True)
class Certificates:
    """Each tensor has shape (N,)."""

    radius: Tensor  # no perturbation of a smaller L2 norm changes the smoothed classifier's class from the label
    label_votes: Tensor
    sample_counts: Tensor


def predict_smoothed(
    classifier: ModuleClassifier, noisy_images: NoisyImages, max_sample_count: int, alpha: float
) -> SmoothedPredictions:
    """Return each image's most probable class under noise, or `ABSTAIN` if the votes do not separate it from the next.

    Another class is returned with a probability of at most `alpha`.
    """
    labels = torch.full((len(noisy_images),), ABSTAIN)
    votes = torch.zeros(len(noisy_images), classifier.num_classes, dtype=torch.long)
    rows = torch.arange(len(noisy_images))
    sample_count = 0
    for analysis in plan_analyses(max_sample_count, alpha):
        if not len(rows):
            break
        votes[rows] += count_votes(classifier, noisy_images.select(rows), analysis.sample_count - sample_count)
        sample_count = analysis.sample_count
        is_decided = analysis.is_majority_significant(votes[rows])
        labels[rows[is_decided]] = votes[rows[is_decided]].argmax(1)
        rows = rows[~is_decided]
    return SmoothedPredictions(labels, votes / votes.sum(1, keepdim=True).clamp_min(1))


def certify_labels(
    sample_label_votes: LabelVoteSampler,
    image_count: int,
    sigma: float,
    radii: Sequence[float],
    analyses: Sequence[Analysis],
) -> Certificates:
    """Sample votes for each image until each of `radii` is either proven, or out of reach of the last analysis.

    An image's radius exceeds its true one with a probability of at most the sum of the alphas of `analyses`.
    """
    requested_radii = torch.tensor(radii, dtype=torch.float64)
    radius = torch.zeros(image_count, dtype=torch.float64)
    label_votes = torch.zeros(image_count, dtype=torch.long)
    sample_counts = torch.zeros_like(label_votes)
    rows = torch.arange(image_count)
    sample_count = 0
    for analysis in analyses:
        if not len(rows):
            break
        label_votes[rows] += sample_label_votes(rows, analysis.sample_count - sample_count)
        sample_count = analysis.sample_count
        sample_counts[rows] = sample_count
        radius[rows] = radius[rows].maximum(analysis.compute_radius(label_votes[rows], sigma))
        attainable_radius = estimate_attainable_radius(label_votes[rows], sample_count, analyses[-1], sigma)
        is_undecided = (radius[rows, None] <= requested_radii) & (requested_radii < attainable_radius[:, None])
        rows = rows[is_undecided.any(1)]
    return Certificates(radius, label_votes, sample_counts)
