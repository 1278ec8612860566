"""The result of `askvit.certify`."""

from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from askvit import __version__
from askvit.certification.procedures import ABSTAIN
from askvit.classifiers.counting import PassCounter
from askvit.evaluation.certify_shards import ImageOutcomes
from askvit.evaluation.metrics import compute_accuracy, compute_interval
from askvit.report.certification import summarize_certification


@dataclass(frozen=True, repr=False)
class Certification:
    """Certificates for the smoothed classifier of a model. None of it describes the base model on its own."""

    base_model: str
    data: str
    sigma: float
    """The standard deviation of the smoothed classifier's noise."""
    alpha: float
    """The maximum probability that an image's `radius` exceeds its true one."""
    radii: list[float]
    """The requested values of eps, in ascending order."""
    labels: Tensor
    """Each image's class index."""
    names: list[str]
    """Each image's file name or row."""
    class_names: list[str]
    copy_groups: Tensor
    outcomes: ImageOutcomes
    passes: PassCounter
    """The `forward` and `backward` passes of the base model, for the certificates and the attack together."""
    is_attacked: bool
    warnings: list[str]
    """What limits the result, such as a model that was not trained with noise."""
    notes: list[str]
    """How the model and the images were read."""

    def __repr__(self) -> str:
        return "\n".join([*self.warnings, *summarize_certification(self.to_dict())])

    @property
    def radius(self) -> Tensor:
        """For each image, the L2 radius within which the smoothed classifier's class is the label; 0 for none."""
        return self.outcomes.radius

    @property
    def certified(self) -> Tensor:
        """Whether each image is certified at the largest eps."""
        return self.radius > self.radii[-1]

    @property
    def predicted(self) -> Tensor:
        """The smoothed classifier's class for each clean image, or -1 where it abstains."""
        return self.outcomes.predicted

    @property
    def certified_accuracy(self) -> float:
        """The fraction of `certified`: a lower bound on the smoothed classifier's robust accuracy."""
        return compute_accuracy(self.certified)

    @property
    def attacked_accuracy(self) -> float | None:
        """The smoothed classifier's accuracy under attack at the largest eps, or None if no attack ran."""
        return compute_accuracy(self.outcomes.is_robust[:, -1]) if self.is_attacked else None

    @property
    def smoothed_accuracy(self) -> float:
        """The smoothed classifier's accuracy on the clean images. An abstention counts as an error."""
        return compute_accuracy(self.predicted == self.labels)

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics and the per-image results as plain values, with the keys of certificate.json."""
        curve = []
        for eps, is_robust in zip(self.radii, self.outcomes.is_robust.T, strict=True):
            point = {"eps": eps} | self._serialize_metric("certified_accuracy", self.radius > eps)
            if self.is_attacked:
                point |= self._serialize_metric("attacked_accuracy", is_robust)
            curve.append(point)
        return {
            "askvit_version": __version__,
            "classifier": "smoothed",
            "base_model": self.base_model,
            "data": self.data,
            "images": len(self.labels),
            "norm": "l2",
            "sigma": self.sigma,
            "alpha": self.alpha,
            **self._serialize_metric("smoothed_accuracy", self.predicted == self.labels),
            "abstention_rate": compute_accuracy(self.predicted == ABSTAIN),
            "curve": curve,
            "passes": asdict(self.passes),
            "warnings": self.warnings,
            "notes": self.notes,
            "class_names": self.class_names,
            "per_image": {"name": self.names, "label": self.labels.tolist(), **self.outcomes.to_dict()},
        }

    def _serialize_metric(self, name: str, is_counted: Tensor) -> dict[str, Any]:
        interval = compute_interval(is_counted, self.copy_groups)
        return {name: compute_accuracy(is_counted), f"{name}_interval": list(interval)}
