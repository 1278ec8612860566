"""What a result keeps of an image's logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.attacks import losses
from askvit.classifiers.outputs import predict_labels


@dataclass(frozen=True)
class Predictions:
    """Every tensor has one entry for each image. Indexing reads or writes all three."""

    predicted: Tensor  # the class, or -1 if it is unknown or the logits hold NaN
    confidence: Tensor  # the softmax probability of that class
    margin: Tensor  # the label's logit minus the largest other one: infinity if unknown, minus infinity for NaN

    @classmethod
    def from_logits(cls, logits: Tensor, labels: Tensor) -> Predictions:
        logits = logits.float()
        margin = (-losses.margin(logits, labels)).nan_to_num(-torch.inf, torch.inf, -torch.inf)
        return cls(predict_labels(logits), logits.softmax(1).amax(1), margin)

    @classmethod
    def create_unknown(cls, labels: Tensor) -> Predictions:
        confidence = torch.full_like(labels, torch.nan, dtype=torch.float32)
        return cls(torch.full_like(labels, -1), confidence, torch.full_like(confidence, torch.inf))

    def __getitem__(self, index: Tensor | tuple[Tensor, ...]) -> Predictions:
        return Predictions(self.predicted[index], self.confidence[index], self.margin[index])

    def __setitem__(self, index: Tensor, predictions: Predictions) -> None:
        self.predicted[index] = predictions.predicted
        self.confidence[index] = predictions.confidence
        self.margin[index] = predictions.margin

    def to_cpu(self) -> Predictions:
        return Predictions(self.predicted.cpu(), self.confidence.cpu(), self.margin.cpu())
