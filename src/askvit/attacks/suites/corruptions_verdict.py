"""The verdict under the common corruptions: an exhaustive search that needs only predicted labels."""

from dataclasses import replace

import torch
from torch import Tensor

from askvit.attacks.predictions import Predictions
from askvit.attacks.state import AttackState
from askvit.attacks.suites.definition import VerdictDefinition, register_verdict
from askvit.threat_models.corruptions.threat_model import NAMES, Corruptions

IS_CORRECT = "is_correct_by_condition"  # the key in `details` of a tensor (N, conditions)


def search_corruptions(state: AttackState[Corruptions]) -> None:
    """Classify every image under every condition, and submit each image's mildest misclassified one.

    The accuracies are metrics of their own, so they come from the model as given, and no image stops early. They go
    into `state.details[IS_CORRECT]`, whose columns are `state.threat.get_conditions()`.
    """
    threat = state.threat
    seeds = threat.sample_seeds(state.images, state.generator)
    single_draw_model = replace(state.reference_model, eot_samples=1)
    predictions = [
        Predictions.from_logits(single_draw_model.compute_logits(images), state.labels)
        for images in threat.render_conditions(seeds, state.images)
    ]
    is_correct = torch.stack([prediction.predicted == state.labels for prediction in predictions], dim=1)
    margins = torch.stack([prediction.margin for prediction in predictions], dim=1).nan_to_num()
    conditions = seeds.new_tensor([(NAMES.index(name), severity) for name, severity in threat.get_conditions()])
    state.details[IS_CORRECT] = is_correct

    rows = state.start().rows
    while len(rows):  # it repeats only for the candidates that the verifier does not confirm, such as near ties
        columns = _select_candidates(is_correct[rows], margins[rows], severities=conditions[:, 1])
        state.finish(rows, torch.column_stack([conditions[columns], seeds[rows]]))
        if state.reference_model.is_stochastic:  # the verifier's draws say nothing about the one that was counted
            return
        is_correct[rows, columns] = ~state.broken[rows]
        rows = rows[~state.broken[rows] & ~is_correct[rows].all(1)]


def _select_candidates(is_correct: Tensor, margins: Tensor, severities: Tensor) -> Tensor:
    """Return each row's column of the lowest margin: among its mildest errors, or among all if it has no error."""
    error_severities = severities.float().where(~is_correct, torch.inf)
    is_mildest = error_severities == error_severities.amin(1, keepdim=True)
    return margins.where(is_mildest, torch.inf).argmin(1)


register_verdict(Corruptions, VerdictDefinition(search=search_corruptions))
