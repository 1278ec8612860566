"""A model whose output also holds the inputs of its decisions, so that an attack can flip them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from askvit.adaptive.steps import DecisionLayout, DiscreteStep
from askvit.adaptive.surrogate import SurrogateModel
from askvit.classifiers.counting import PassCounter
from askvit.classifiers.module import ModuleClassifier

ABSENT_SCORE = -1e4  # of an option that a decision does not have, and of a decision that a pass did not reach


class DecisionModel(nn.Module):
    """Returns the logits followed by the flattened option scores. `split_output` separates them."""

    def __init__(self, classifier: ModuleClassifier, steps: Sequence[DiscreteStep]) -> None:
        super().__init__()
        self.surrogate = SurrogateModel(classifier.module, steps)
        self.classifier = replace(classifier, module=self.surrogate, eot_samples=1, pass_counter=PassCounter())
        self.layouts = {step.key: step.layout for step in steps if step.is_decision and step.layout}
        self.option_count = max(layout.option_count for layout in self.layouts.values())

    def split_output(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits (N, classes) and the scores (N, decisions, options), in units of their typical spread."""
        class_count = self.classifier.num_classes
        return output[:, :class_count], output[:, class_count:].unflatten(1, (-1, self.option_count))

    def forward(self, images: Tensor) -> Tensor:
        logits = self.classifier.forward(images)
        scores = []
        for key, layout in self.layouts.items():
            step_scores = self._arrange(self.surrogate.decision_scores.get(key, []), layout, logits)
            if step_scores is None:  # the model loops over its images, or passes on only some of them
                return torch.cat([self.forward(image[None]) for image in images])
            scores.append(step_scores.flatten(1))
        return torch.cat([logits, *scores], dim=1)

    def _arrange(self, calls: list[Tensor], layout: DecisionLayout, logits: Tensor) -> Tensor | None:
        """Return the scores of one step as (N, layout.count, options), or None if their images are unknown."""
        image_count = len(logits)
        parts = []
        for scores in calls:
            if image_count > 1:
                if layout.batch_dim is None or scores.shape[:-1][layout.batch_dim :][:1] != (image_count,):
                    return None
                scores = scores.movedim(layout.batch_dim, 0)
            option_count = scores.shape[-1]
            rows = scores.reshape(image_count, scores.numel() // (image_count * option_count), option_count)
            rows = (rows.to(logits) / layout.scale).clamp_min(ABSENT_SCORE)
            parts.append(F.pad(rows, (0, self.option_count - option_count), value=ABSENT_SCORE))
        parts.append(logits.new_full((image_count, layout.count, self.option_count), ABSENT_SCORE))
        return torch.cat(parts, dim=1)[:, : layout.count]
