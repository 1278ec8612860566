"""Certifies and attacks the smoothed classifier on one shard of images at a time."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from askvit.attacks.gradient.smoothed import attack_smoothed_classifier
from askvit.attacks.state import mask_to_indices
from askvit.certification.procedures import certify_labels, predict_smoothed
from askvit.certification.statistics import Analysis
from askvit.certification.voting import NoisyImages, count_votes
from askvit.classifiers.module import ModuleClassifier
from askvit.evaluation.context import EvalShard
from askvit.options import DEFAULT_PREDICTION_SAMPLES, CertifyOptions
from askvit.runtime.rng import fork_seeded_rng, make_generator
from askvit.threat_models.lp import L2

SHARD_SIZE = 16  # small, since an image takes thousands of passes
# The independent random streams: one of noise for each image, and one of a stochastic model for each shard.
NOISE_STREAM = 1
MODEL_STREAM = 2


@dataclass(frozen=True)
class ImageOutcomes:
    """One row for each image, on the CPU. The field names are the stored keys of `per_image`."""

    radius: Tensor  # (N,) the certified radius, or 0 without a certificate
    label_votes: Tensor  # (N,)
    samples: Tensor  # (N,) all the votes of the certificate
    predicted: Tensor  # (N,) the smoothed classifier's class for the clean image, or -1 if it abstains
    is_robust: Tensor  # (N, radii) whether it is correct, and the attack changed nothing at that radius

    def to_dict(self) -> dict[str, list[Any]]:
        return {field.name: getattr(self, field.name).tolist() for field in fields(self)}

    @classmethod
    def from_dicts(cls, records: list[dict[str, Any]]) -> ImageOutcomes:
        """Return the concatenation of `records`."""
        columns = {field.name: [value for record in records for value in record[field.name]] for field in fields(cls)}
        radius = torch.tensor(columns.pop("radius"), dtype=torch.float64)
        return cls(radius, **{name: torch.tensor(values) for name, values in columns.items()})


@dataclass(frozen=True)
class Certifier:
    classifier: ModuleClassifier  # from `make_voting_classifier`
    sigma: float
    radii: list[float]  # in ascending order
    analyses: list[Analysis]
    options: CertifyOptions

    def run_shard(self, shard: EvalShard) -> ImageOutcomes:
        device = self.classifier.device
        seed = self.options.seed
        generators = [make_generator(seed, NOISE_STREAM, index, device=device) for index in shard.indices.tolist()]
        noisy_images = NoisyImages(shard.images, generators, self.sigma)
        labels = shard.labels.cpu()

        def sample_label_votes(rows: Tensor, sample_count: int) -> Tensor:
            votes = count_votes(self.classifier, noisy_images.select(rows), sample_count)
            return votes.gather(1, labels[rows, None])[:, 0]

        with fork_seeded_rng(make_generator(seed, MODEL_STREAM, shard.stream_index).initial_seed(), device):
            certificates = certify_labels(sample_label_votes, len(labels), self.sigma, self.radii, self.analyses)
            predicted = labels.clone()  # a certificate of any radius proves the prediction
            uncertified_rows = mask_to_indices(certificates.radius == 0)
            predicted[uncertified_rows] = self._predict_labels(noisy_images.select(uncertified_rows))
            is_robust = self._run_attacks(noisy_images, labels, predicted == labels, certificates.radius)
        return ImageOutcomes(
            certificates.radius, certificates.label_votes, certificates.sample_counts, predicted, is_robust
        )

    def _predict_labels(self, noisy_images: NoisyImages) -> Tensor:
        return predict_smoothed(self.classifier, noisy_images, DEFAULT_PREDICTION_SAMPLES, self.options.alpha).labels

    def _run_attacks(self, noisy_images: NoisyImages, labels: Tensor, is_correct: Tensor, radius: Tensor) -> Tensor:
        """Return (N, radii) whether each image stays correct. It is attacked only beyond its certified `radius`."""
        columns = []
        is_robust = is_correct
        for eps in self.radii:
            rows = mask_to_indices(is_robust & (radius <= eps))
            if eps and self.options.attack_steps and len(rows):
                attacked_images = noisy_images.select(rows)
                attacked_labels = labels[rows].to(self.classifier.device)
                examples = attack_smoothed_classifier(
                    self.classifier, L2(eps), attacked_images, attacked_labels, self.options.attack_steps
                )
                is_unchanged = self._predict_labels(replace(attacked_images, images=examples)) == labels[rows]
                is_robust = is_robust.index_put((rows,), is_unchanged)
            columns.append(is_robust)
        return torch.stack(columns, dim=1)
