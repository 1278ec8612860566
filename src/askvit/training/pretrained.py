"""Trained initial weights: how they are recognized, and the fit of their head before any other layer changes."""

import logging
from contextlib import ExitStack
from statistics import fmean, median

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from askvit.classifiers.module import ModuleClassifier
from askvit.data.dataset import ImageSet
from askvit.models.heads import find_head_layers
from askvit.report.statistics import compute_wilson_interval
from askvit.runtime.rng import make_generator
from askvit.training.balancing import compute_image_weights, sample_balanced_images
from askvit.training.collapse import predict_balanced_sample
from askvit.training.preparation import TrainingData

logger = logging.getLogger(__name__)

NORMALIZATION_LAYERS = (_BatchNorm, nn.LayerNorm, nn.GroupNorm)
MIN_TRAINED_LAYER_FRACTION = 1 / 3
MIN_MATRIX_DIMENSION = 16
MIN_TRAINED_SPECTRAL_RATIO = 1.3  # of the largest singular value to that of a random matrix
POWER_ITERATIONS = 20

MAX_HEAD_IMAGE_COUNT = 2000
MIN_HEAD_IMAGES_PER_CLASS = 10  # raises that maximum
HEAD_WEIGHT_DECAY = 25  # divided by the image count, for features whose variance averages 1
HEAD_ITERATIONS = 50


def has_trained_layers(network: nn.Module, is_assumed_trained: bool = False) -> bool:
    """Return whether the normalization layers or the weight matrices of `network` differ from any initialization.

    This recognizes a pretrained backbone below a new head, whose accuracy is that of an untrained network. Training
    makes a normalization layer's bias vary between channels. It also correlates the rows of a matrix, which lifts its
    largest singular value above the Marchenko-Pastur bound.

    Args:
        network: The network.
        is_assumed_trained: The result for a network without such a bias, whose matrices can be trained and look random.
    """
    biases = [layer.bias for layer in network.modules() if isinstance(layer, NORMALIZATION_LAYERS)]
    bias_flags = [len(bias.unique()) > 1 for bias in biases if bias is not None]
    if is_assumed_trained and not bias_flags:
        return True
    matrices = _get_weight_matrices(network)
    matrix_flags = [_compute_spectral_ratio(matrix) > MIN_TRAINED_SPECTRAL_RATIO for matrix in matrices]
    return any(fmean(flags) >= MIN_TRAINED_LAYER_FRACTION for flags in (bias_flags, matrix_flags) if flags)


def compute_weight_scale(network: nn.Module) -> float:
    """Return the median root mean square of the weight matrices of `network`, or 0 if it has none."""
    return median([float(matrix.square().mean().sqrt()) for matrix in _get_weight_matrices(network)] or [0])


def uses_only_layer_norm(network: nn.Module) -> bool:
    """Return whether `network` has LayerNorm and no other normalization layer, as ViT and ConvNeXt do."""
    layers = [layer for layer in network.modules() if isinstance(layer, NORMALIZATION_LAYERS)]
    return bool(layers) and all(isinstance(layer, nn.LayerNorm) for layer in layers)


def is_above_chance(data: TrainingData, classifier: ModuleClassifier) -> bool:
    """Return whether `classifier` is well above the accuracy of a constant model on the training images."""
    predictions, labels = predict_balanced_sample(classifier, data.training, data.preprocessing)
    chance_accuracy = int(labels.bincount().max()) / len(labels)
    lower_bound, _ = compute_wilson_interval(int((predictions == labels).sum()), len(labels))
    return lower_bound > chance_accuracy + (1 - chance_accuracy) / 4


def fit_head(data: TrainingData, classifier: ModuleClassifier, balance: bool) -> None:
    """Fit the last Linear layer of `classifier.module` by logistic regression on the features of clean images.

    The gradients of a random head would otherwise distort the pretrained features (Kumar et al., 2022).
    """
    layers = [
        layer
        for layer in find_head_layers(data.model.network).values()
        if layer.out_features == classifier.num_classes and layer.weight.requires_grad
    ]
    max_count = max(MAX_HEAD_IMAGE_COUNT, MIN_HEAD_IMAGES_PER_CLASS * classifier.num_classes)
    images = sample_balanced_images(data.training, max_count)
    features_by_layer = _extract_features(layers, data, images, classifier)
    if not features_by_layer:
        logger.info("The model does not end in a trainable Linear layer, so its head is trained with the other layers.")
        return
    image_weights = compute_image_weights(images.labels, balance).float()
    for layer, features in features_by_layer.items():
        _fit_linear_layer(layer, features, images.labels, image_weights)
    logger.info("Fitted the head on the features of %s training images.", f"{len(images):,}")


def _get_weight_matrices(network: nn.Module) -> list[Tensor]:
    """Return the flattened weights of the linear and convolution layers, without the narrow ones."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    matrices = [layer.weight.detach().flatten(1).float() for layer in layers]
    return [matrix for matrix in matrices if min(matrix.shape) >= MIN_MATRIX_DIMENSION]


def _compute_spectral_ratio(matrix: Tensor) -> float:
    """Return the largest singular value of `matrix`, over that of independent entries with the same variance."""
    matrix = matrix - matrix.mean()
    row_count, column_count = matrix.shape
    vector = torch.randn(column_count, generator=make_generator(0)).to(matrix)
    for _ in range(POWER_ITERATIONS):
        vector = F.normalize(F.normalize(matrix @ vector, dim=0) @ matrix, dim=0)
    random_norm = matrix.std() * (row_count**0.5 + column_count**0.5)
    return float((matrix @ vector).norm() / random_norm.clamp_min(torch.finfo().tiny))


def _extract_features(
    layers: list[nn.Linear], data: TrainingData, images: ImageSet, classifier: ModuleClassifier
) -> dict[nn.Linear, Tensor]:
    """Return the inputs (N, in_features) of those `layers` that get exactly one feature vector for each image."""
    inputs: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}

    def record_input(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs[layer].append(arguments[0].flatten(0, -2).float().cpu())

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record_input))
        for chunk in images.iterate_chunks(classifier.batch_size) if layers else ():
            classifier.compute_logits(classifier.to_device(chunk.read(data.preprocessing)))
    return {layer: torch.cat(inputs[layer]) for layer in layers if sum(map(len, inputs[layer])) == len(images)}


def _fit_linear_layer(layer: nn.Linear, features: Tensor, labels: Tensor, image_weights: Tensor) -> None:
    """Minimize the cross-entropy, weighted by `image_weights` (N,), of `layer` on `features` (N, in_features)."""
    has_bias = layer.bias is not None
    mean = features.mean(0) * has_bias
    scale = (features - mean).square().mean().sqrt().clamp_min(1e-6)
    features = (features - mean) / scale
    weight = torch.zeros(layer.weight.shape, requires_grad=True)
    bias = torch.zeros(layer.out_features, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=HEAD_ITERATIONS, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        losses = F.cross_entropy(F.linear(features, weight, bias * has_bias), labels, reduction="none")
        loss = losses @ image_weights + HEAD_WEIGHT_DECAY / len(labels) * weight.square().sum()
        loss.backward()
        return loss.detach()

    optimizer.step(compute_loss)
    with torch.no_grad():
        layer.weight.copy_(weight / scale)
        if has_bias:
            layer.bias.copy_(bias - weight @ mean / scale)
