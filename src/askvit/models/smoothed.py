"""The smoothed classifier of a model: the class that the model predicts most often under Gaussian noise."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from askvit.certification.procedures import SmoothedPredictions, predict_smoothed
from askvit.certification.voting import NoisyImages, make_voting_classifier
from askvit.classifiers.wrapping import wrap_classifier
from askvit.errors import InputError, format_option, require_positive
from askvit.models.metadata import Model, ModelMetadata
from askvit.options import DEFAULT_ALPHA, DEFAULT_PREDICTION_SAMPLES, PredictOptions, Recipe
from askvit.runtime.rng import make_generator


class MajorityVote(nn.Module):
    """The network of a `SmoothedModel`. Its noise is seeded from torch's global generator."""

    def __init__(self, base_model: Model, sigma: float) -> None:
        super().__init__()
        self.base_model = base_model
        self.sigma = sigma
        self.training = base_model.training

    def forward(self, images: Tensor) -> Tensor:
        return self.collect_votes(images, PredictOptions()).vote_fractions.to(images.device)

    def collect_votes(self, images: Tensor, options: PredictOptions) -> SmoothedPredictions:
        if images.ndim != 4 or not len(images):
            raise InputError(f"images must have shape (N, C, H, W) with N above 0, got {tuple(images.shape)}.")
        seed = int(torch.randint(2**62, ()))
        images = images.detach()
        with wrap_classifier(self.base_model, images, seed=seed) as classifier:
            images = classifier.to_device(images)
            classifier = make_voting_classifier(classifier, images[:1], self.sigma)
            generators = [make_generator(seed, row, device=images.device) for row in range(len(images))]
            noisy_images = NoisyImages(images, generators, self.sigma)
            return predict_smoothed(classifier, noisy_images, options.samples, options.alpha)


class SmoothedModel(Model):
    """Maps pixels (N, C, H, W) in [0, 1] to the fractions (N, num_classes) of the base model's votes under noise.

    A certificate covers the result of `predict`, and not the argmax of these fractions, which never abstains.
    """

    network: MajorityVote

    def __init__(self, base_model: Model, sigma: float | None = None) -> None:
        if isinstance(base_model, SmoothedModel):
            sigma = base_model.sigma if sigma is None else sigma
            base_model = base_model.base_model
        sigma = resolve_sigma(base_model.metadata, sigma)
        name = f"{base_model.metadata.name}, smoothed with sigma={sigma:g}"
        metadata = replace(base_model.metadata, name=name, architecture=None, normalization=None, sigma=None)
        super().__init__(MajorityVote(base_model, sigma), metadata)

    @property
    def base_model(self) -> Model:
        return self.network.base_model

    @property
    def sigma(self) -> float:
        return self.network.sigma

    def predict(
        self, images: Tensor, *, samples: int = DEFAULT_PREDICTION_SAMPLES, alpha: float = DEFAULT_ALPHA
    ) -> Tensor:
        """Return the class indices (N,) of `images` (N, C, H, W), with -1 where the classifier abstains.

        Args:
            images: Pixels in [0, 1].
            samples: The maximum number of noisy copies of an image, after which the classifier abstains.
            alpha: The maximum probability of a class that is not the most probable one under noise.
        """
        return self.network.collect_votes(images, PredictOptions(samples=samples, alpha=alpha)).labels.to(images.device)


def resolve_sigma(metadata: ModelMetadata, sigma: float | None) -> float:
    """Return `sigma`, or else the one that the model was trained with. Raise InputError if there is neither."""
    require_positive(sigma=sigma)
    sigma = sigma or metadata.sigma
    if sigma is None:
        raise InputError(
            f"{format_option('sigma')} is required, since {metadata.name} does not record training with noise. "
            f"{get_training_advice(Recipe.sigma)}"
        )
    return float(sigma)


def get_training_advice(sigma: float) -> str:
    return (
        "A model is usually accurate under noise only if it was trained with that noise: train it with "
        f"{format_option('objective', 'gaussian')} and {format_option('sigma', sigma)}."
    )
