"""The SmoothAdv attack (Salman et al., 2019): projected ascent against a classifier under Gaussian noise."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from askvit.attacks import losses
from askvit.attacks.gradient.ascent import AscentStep, accumulate_momentum, make_cosine_schedule, run_projected_ascent
from askvit.attacks.state import ActiveSet, mask_to_indices
from askvit.certification.voting import NoisyImages, iterate_votes
from askvit.classifiers.module import ModuleClassifier
from askvit.threat_models.lp import LpThreatModel

TOTAL_STEP_SIZE = 2  # under fixed noise, over all steps, in units of eps
INITIAL_STEP_SIZE = 0.75  # under fresh noise, in units of eps
MOMENTUM = 0.5
GRADIENT_SAMPLE_COUNT = 8  # draws for each image and step
VOTE_SAMPLE_COUNT = 128  # the same for a model without gradients


def compute_smoothed_gradient(classifier: ModuleClassifier, images: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
    """Return the direction (N, C, H, W) that lowers the label's probability, averaged over `noise` (N, M, C, H, W)."""
    noisy_images = (images[:, None] + noise).flatten(0, 1)
    noisy_labels = labels.repeat_interleave(noise.shape[1])
    logits, gradients = classifier.compute_gradient(noisy_images, losses.log_odds_loss, noisy_labels)
    # A probability p changes by p * (1 - p) times its log-odds. That factor underflows unless it is normalized.
    log_odds = losses.log_odds_loss(logits, noisy_labels).view(noise.shape[:2]).nan_to_num()
    weights = (F.logsigmoid(log_odds) + F.logsigmoid(-log_odds)).softmax(1)
    return torch.einsum("nm,nm...->n...", weights, gradients.view(noise.shape))


def attack_under_noise(
    classifier: ModuleClassifier, threat: LpThreatModel, images: Tensor, labels: Tensor, noise: Tensor, step_count: int
) -> Tensor:
    """Return the perturbed `images` (N, C, H, W) for which `noise` (N, C, H, W) is most harmful, without it."""
    active = ActiveSet(x=images, clean=images)
    schedule = [AscentStep(threat, TOTAL_STEP_SIZE * threat.eps / step_count)] * step_count
    run_projected_ascent(
        active, schedule, lambda _: compute_smoothed_gradient(classifier, active.x, labels, noise[:, None])
    )
    return active.x


def attack_smoothed_classifier(
    classifier: ModuleClassifier, threat: LpThreatModel, noisy_images: NoisyImages, labels: Tensor, step_count: int
) -> Tensor:
    """Return unverified adversarial examples (N, C, H, W) of the smoothed classifier. Each step draws fresh noise."""
    images = noisy_images.images
    active = ActiveSet(x=images, clean=images, velocity=torch.zeros_like(images))

    def compute_direction(step_index: int) -> Tensor:
        gradient = _estimate_gradient(classifier, replace(noisy_images, images=active.x), labels)
        active.velocity = accumulate_momentum(active.velocity, gradient, MOMENTUM)
        return active.velocity

    run_projected_ascent(active, make_cosine_schedule(threat, step_count, INITIAL_STEP_SIZE), compute_direction)
    return active.x


def _estimate_gradient(classifier: ModuleClassifier, noisy_images: NoisyImages, labels: Tensor) -> Tensor:
    """Return a direction (N, C, H, W) that lowers the label's votes.

    Where the model has no gradient, it is the covariance of the noise with the wrong votes, by Stein's lemma.
    """
    gradient = torch.zeros_like(noisy_images.images)
    if classifier.is_differentiable:
        noise = torch.stack([noisy_images.sample_noise(row, GRADIENT_SAMPLE_COUNT) for row in range(len(labels))])
        gradient = compute_smoothed_gradient(classifier, noisy_images.images, labels, noise)
    rows = mask_to_indices(~gradient.flatten(1).any(1))
    for index, noise, votes in iterate_votes(classifier, noisy_images.select(rows), VOTE_SAMPLE_COUNT):
        is_wrong = (votes != labels[rows[index]]).to(noise.dtype)
        gradient[rows[index]] += torch.tensordot(is_wrong - is_wrong.mean(), noise, dims=1)
    return gradient
