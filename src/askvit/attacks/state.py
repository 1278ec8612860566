"""The mutable state of an attack on one shard of images."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from askvit.adaptive.steps import DiscreteStep
from askvit.attacks.draws import is_decisively_misclassified
from askvit.attacks.losses import Loss, mask_label_logits
from askvit.attacks.output import AttackOutput
from askvit.attacks.predictions import Predictions
from askvit.attacks.verification import VerificationResult, verify_candidates
from askvit.classifiers.module import ModuleClassifier
from askvit.classifiers.outputs import predict_labels
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.lp import LpThreatModel, broadcast_per_sample, compute_norm

ZERO_GRADIENT_THRESHOLD = 1e-18  # for the largest absolute entry of an image's gradient
# For each device type: the maximum number of pixel values in a shard, and of images.
SHARD_LIMITS = {"cpu": (2**23, 512), "cuda": (2**26, 2048)}
MIN_SHARD_SIZE = 8
BOUNDARY_SCALES = (1, 1.001, 1.01)  # of a minimum-norm perturbation, tried in turn until the verifier confirms it


def get_shard_size(shape: Sequence[int], device: torch.device) -> int:
    """Return the number of images of `shape` in a shard, all of which an attack advances together.

    It depends on `shape` and the type of `device` alone, as random numbers do: not on the batch size or free memory.
    """
    max_value_count, max_image_count = SHARD_LIMITS.get(device.type, SHARD_LIMITS["cpu"])
    return min(max(max_value_count // math.prod(shape), MIN_SHARD_SIZE), max_image_count)


def mask_to_indices(mask: Tensor) -> Tensor:
    """Return the indices at which `mask` (N,) is true: one host synchronization instead of one for each use."""
    return mask.nonzero()[:, 0]


class ActiveSet:
    """The images that are still under attack.

    An attack stores its own tensors as further attributes. Every attribute has one row for each image, and `remove`
    shrinks all of them together.

    Attributes:
        rows: The images' indices in the `AttackState`.
        clean: The clean images (N, C, H, W).
        goal: The labels, or the target classes of a targeted attack.
    """

    def __init__(self, **tensors: Tensor) -> None:
        vars(self).update(tensors)

    def __len__(self) -> int:
        return len(self.clean)

    def select(self, mask: Tensor) -> ActiveSet:
        """Return a copy that has the images where `mask` is true."""
        indices = mask_to_indices(mask)
        return ActiveSet(**{name: tensor.index_select(0, indices) for name, tensor in vars(self).items()})

    def remove(self, mask: Tensor) -> None:
        """Remove the images where `mask` is true."""
        if mask.any():
            vars(self).update(vars(self.select(~mask)))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Tensor: ...
        def __setattr__(self, name: str, value: Tensor) -> None: ...


class AttackState[T: ThreatModel = LpThreatModel]:
    """Gives an attack its images and its model, and records the candidates that the verifier confirms.

    An attack searches on `search_model`, which may be an optimized copy of `reference_model`, and submits candidates
    to `check`, `remove_verified`, `finish` or `finish_nearest`. `AttackOutput` describes the recorded attributes.
    """

    def __init__(
        self,
        images: Tensor,
        labels: Tensor,
        threat: T,
        *,
        reference_model: ModuleClassifier,
        search_model: ModuleClassifier,
        generator: torch.Generator,
        surrogate: ModuleClassifier | None = None,
        targets: Tensor | None = None,
        stop_early: bool = True,
        discrete_steps: Sequence[DiscreteStep] = (),
    ) -> None:
        self.images = images
        self.labels = labels
        self.threat = threat
        self.reference_model = reference_model
        self.search_model = search_model
        self.generator = generator
        self.surrogate = surrogate
        self.is_targeted = targets is not None
        self.goals = labels if targets is None else targets
        self.stop_early = stop_early and not reference_model.is_stochastic
        self.discrete_steps = discrete_steps

        self.adversarial_images = images.clone()
        # Without early stopping: each image's last iterate that appeared to succeed, if the runner asks for it.
        self.earlier_successes: Tensor | None = None
        self.broken = torch.zeros_like(labels, dtype=torch.bool)
        self.is_successful = torch.zeros_like(self.broken)
        self.distance = images.new_full(labels.shape, torch.inf)
        self.min_distance = torch.full_like(self.distance, torch.inf)
        self.predictions = Predictions.create_unknown(labels)
        self.details: dict[str, Tensor] = {}
        self.queries = torch.zeros_like(labels)
        self.has_zero_gradient = torch.zeros_like(self.broken)
        self.is_rejected = torch.zeros_like(self.broken)
        self.broken_by: Counter[str] = Counter()
        self.diagnostics: Counter[str] = Counter()

    @property
    def queue_size(self) -> int:
        """The maximum number of candidates, such as targets and restarts of the images, to advance together."""
        return get_shard_size(self.images.shape[1:], self.images.device)

    def get_output(self) -> AttackOutput:
        """Return the recorded attributes. The tensors are not copied."""
        return AttackOutput(**{field.name: getattr(self, field.name) for field in fields(AttackOutput)})

    def start(self) -> ActiveSet:
        """Return the images on which the attack has not succeeded yet, except those whose target is their label."""
        is_pending = ~self.is_successful
        if self.is_targeted:
            is_pending &= self.goals != self.labels
        rows = mask_to_indices(is_pending)
        return ActiveSet(rows=rows, clean=self.images[rows], goal=self.goals[rows])

    @contextmanager
    def record_stage(self, name: str) -> Iterator[None]:
        """Add the number of images that are broken inside the context to `broken_by[name]`."""
        initial_broken_count = int(self.broken.sum())
        yield
        self.broken_by[name] += int(self.broken.sum()) - initial_broken_count

    def orient_loss(self, loss: Loss) -> Loss:
        """Return the untargeted `loss`, negated if the attack is targeted."""
        if self.is_targeted:
            return lambda logits, goal: -loss(logits, goal)
        return loss

    def succeeds(self, logits: Tensor, goal: Tensor) -> Tensor:
        """Return whether `logits` predict the target class `goal` or, if untargeted, any class but `goal`."""
        return (predict_labels(logits) == goal) == self.is_targeted

    def rank_target_classes(self, max_count: int) -> Tensor:
        """Return up to `max_count` incorrect classes for each image (N, K), by descending clean logit."""
        logits = self.reference_model.compute_logits(self.images)
        return mask_label_logits(logits, self.labels).topk(min(max_count, logits.shape[1] - 1)).indices

    def gradient(self, active: ActiveSet, x: Tensor, loss: Loss, *per_image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits at `x`, and the gradient of `loss(logits, active.goal, *per_image)` with respect to `x`."""
        logits, gradient = self.search_model.compute_gradient(x, loss, active.goal, *per_image)
        max_magnitudes = compute_norm(gradient, torch.inf).view(len(x), -1).amax(1)
        self.has_zero_gradient.index_add_(0, active.rows, max_magnitudes < ZERO_GRADIENT_THRESHOLD)
        return logits, gradient

    def query(self, rows: Tensor, x: Tensor) -> Tensor:
        """Return the logits at `x`, and count one query for each entry of `rows`."""
        self.queries.index_add_(0, rows, torch.ones_like(rows))
        return self.search_model.compute_logits(x)

    def check(self, active: ActiveSet, x: Tensor, success: Tensor) -> None:
        """Call `remove_verified` if `stop_early` is set."""
        if self.stop_early:
            self.remove_verified(active, x, success)
        elif self.earlier_successes is not None:
            indices = mask_to_indices(success)
            self.earlier_successes[active.rows[indices]] = x[indices]

    def remove_verified(self, active: ActiveSet, x: Tensor, success: Tensor) -> None:
        """Verify the candidates `x` where `success` is true, and remove the confirmed images from `active`."""
        indices = mask_to_indices(success)
        if len(indices):
            self.finish(active.rows[indices], x[indices])
            active.remove(self.is_successful[active.rows])

    def finish(self, rows: Tensor, x: Tensor) -> None:
        """Verify the parameters `x`, and keep each image that is feasible and no worse than the row's earlier one."""
        if not len(rows):
            return
        verification = self._verify_candidates(rows, x)
        if self.reference_model.is_stochastic:
            is_decisive = is_decisively_misclassified(self.reference_model, verification.images, self.labels[rows])
            verification = replace(verification, is_misclassified=verification.is_misclassified & is_decisive)
        is_successful = verification.is_feasible & self._is_goal_reached(rows, verification)
        is_stronger = self.is_targeted | (verification.predictions.margin <= self.predictions.margin[rows])
        is_no_worse = ~self.is_successful[rows] & (verification.is_adversarial | (~self.broken[rows] & is_stronger))
        kept_indices = mask_to_indices(is_successful | (verification.is_feasible & is_no_worse))
        self.adversarial_images[rows[kept_indices]] = verification.images[kept_indices]
        self.predictions[rows[kept_indices]] = verification.predictions[kept_indices]
        distance = verification.distance.clamp_max(self.threat.eps).to(self.min_distance)
        self.min_distance[rows] = distance.where(verification.is_adversarial, torch.inf).minimum(
            self.min_distance[rows]
        )
        self.is_rejected[rows] |= ~verification.is_feasible
        self.broken[rows] |= verification.is_adversarial
        self.is_successful[rows] |= is_successful

    def finish_nearest(self: AttackState, rows: Tensor, x: Tensor) -> None:
        """Record the distances of a minimum-norm attack's candidates `x`. Only those within eps are successes.

        The candidates lie on the decision boundary, where rounding decides, so an unconfirmed one is scaled up.
        """
        for scale in BOUNDARY_SCALES:
            if not len(rows):
                return
            clean = self.images[rows]
            candidates = torch.lerp(clean, x, scale).clamp_(0, 1)
            verification = self._verify_candidates(rows, candidates)
            is_confirmed = self._is_goal_reached(rows, verification)
            is_nearer = is_confirmed & (verification.distance < self.distance[rows])
            projected = self.threat.project(candidates, clean)
            feasible_candidates = candidates.where(broadcast_per_sample(verification.is_feasible), projected)
            self.distance[rows[is_nearer]] = verification.distance[is_nearer]
            self.min_distance[rows[is_nearer]] = verification.distance[is_nearer]
            self.predictions[rows[is_nearer]] = verification.predictions[is_nearer]
            self.adversarial_images[rows[is_nearer]] = feasible_candidates[is_nearer]
            self.broken[rows] |= is_nearer & verification.is_adversarial
            self.is_successful[rows] |= is_nearer & verification.is_adversarial
            rows = rows[~is_confirmed]
            x = x[~is_confirmed]

    def _verify_candidates(self, rows: Tensor, x: Tensor) -> VerificationResult:
        return verify_candidates(self.reference_model, self.threat, x, self.images[rows], self.labels[rows])

    def _is_goal_reached(self, rows: Tensor, verification: VerificationResult) -> Tensor:
        if self.is_targeted:
            return verification.is_misclassified & (verification.predictions.predicted == self.goals[rows])
        return verification.is_misclassified
