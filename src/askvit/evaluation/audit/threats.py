"""Chooses the threat models of an audit, and their budgets."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from askvit.attacks.suites.black_box_search import LABEL_ONLY_THREAT_MODELS
from askvit.attacks.suites.definition import get_verdict_definition
from askvit.errors import InputError, format_option
from askvit.evaluation.context import EvaluationContext
from askvit.report.findings import THREAT_TITLES
from askvit.report.records import CLEAN
from askvit.runtime.preprocess_config import Shape
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.lp import L2, Linf
from askvit.threat_models.registry import DEFAULT_NORM, ThreatSpec, make_threat_models, split_threat_specs

ALL = "all"
ALL_PATTERN = re.compile(rf"(^|,)\s*{ALL}\s*(?=,|$)")
# The conventional budgets of CIFAR-10 and of ImageNet.
SMALL_IMAGE_SIZE = 32
LARGE_IMAGE_SIZE = 224
LARGE_LINF_EPS = 4 / 255
LARGE_L2_EPS = 3.0


@dataclass(frozen=True)
class AuditedThreat:
    name: str  # unique in an audit; it names the result directory and the requirements
    threat_models: list[ThreatModel]  # in ascending order of eps
    unsupported_reason: str | None = None

    @property
    def threat(self) -> ThreatModel:
        return self.threat_models[-1]


def choose_threats(context: EvaluationContext) -> list[AuditedThreat]:
    """Return the clean evaluation, the built-in threat models if all are requested, and the listed ones.

    Raises:
        InputError: If a listed threat model is invalid or has eps 0, or `eps` applies to none of the threat models.
    """
    options = context.options
    specs, includes_all = _split_specs(options.threat)
    listed_threats = [_make_listed_threat(context, spec) for spec in specs]
    listed_names = {threat.name for threat in listed_threats}
    default_names = [name for name in THREAT_TITLES if includes_all and name not in listed_names]
    threats = [_make_default_threat(context, name) for name in default_names] + listed_threats
    if options.eps is not None and _get_eps_norm(context) not in {threat.name for threat in threats}:
        raise InputError(
            f"{format_option('eps', options.eps)} is the budget of {_get_eps_norm(context)}, which "
            f"{format_option('threat')} does not list. Write each budget in its threat model, as in l2:eps=0.5."
        )

    audited_threats = [AuditedThreat(CLEAN, [Linf(0.0)])]
    name_counts: Counter[str] = Counter()
    for threat in threats:
        if not threat.threat.eps:
            raise InputError(f"The budget of {threat.name} must be above 0. An audit always scores the clean images.")
        name_counts[threat.name] += 1
        name = threat.name if name_counts[threat.name] == 1 else f"{threat.name}-{name_counts[threat.name]}"
        reason = threat.unsupported_reason or _get_unsupported_reason(context, threat.threat)
        audited_threats.append(AuditedThreat(name, threat.threat_models, reason))
    return audited_threats


def _split_specs(threats: Any) -> tuple[list[ThreatSpec], bool]:
    """Return the specs in `threats` other than `ALL`, and whether the built-in threat models are requested."""
    if threats is None:
        return [], True
    if isinstance(threats, str):
        text, all_count = ALL_PATTERN.subn("", threats)
        if all_count and not text:
            return [], True
        return split_threat_specs(text.removeprefix(",")), all_count > 0
    specs = split_threat_specs(threats)
    return [spec for spec in specs if spec != ALL], ALL in specs


def _make_listed_threat(context: EvaluationContext, spec: ThreatSpec) -> AuditedThreat:
    name = spec.partition(":")[0].strip().lower() if isinstance(spec, str) else None
    eps = context.options.eps if name == _get_eps_norm(context) else None
    default = _get_default_threat_model(context, name)
    if default and spec == name:
        spec = default
    threat_models = make_threat_models(eps, default=default, threat=spec, shape=context.preprocessing.shape)
    return AuditedThreat(threat_models[-1].norm, threat_models)


def _make_default_threat(context: EvaluationContext, name: str) -> AuditedThreat:
    """Return the built-in threat model `name`, marked as unsupported if it is undefined for the images' shape."""
    try:
        return _make_listed_threat(context, name)
    except InputError as error:
        if context.options.eps is not None and name == _get_eps_norm(context):
            raise
        return AuditedThreat(name, make_threat_models(threat=name), str(error))


def _get_eps_norm(context: EvaluationContext) -> str:
    return (context.options.norm or DEFAULT_NORM).lower()


def _get_default_threat_model(context: EvaluationContext, name: str | None) -> ThreatModel | None:
    """Return the threat model `name` as the model was trained for it, or else scaled to the image size.

    None means that the threat model's own defaults follow the image size.
    """
    trained_threat = context.model.metadata.threat
    if trained_threat and trained_threat.eps and trained_threat.norm == name:
        return trained_threat
    return _scale_threat_model(name, context.preprocessing.shape)


def _scale_threat_model(name: str | None, shape: Shape) -> ThreatModel | None:
    """Return Linf or L2 for images of `shape` that are larger than `SMALL_IMAGE_SIZE`, and otherwise None."""
    _, height, width = shape
    fraction = (math.sqrt(height * width) - SMALL_IMAGE_SIZE) / (LARGE_IMAGE_SIZE - SMALL_IMAGE_SIZE)
    if fraction > 0 and name == Linf.norm:
        return Linf(LARGE_LINF_EPS)
    if fraction > 0 and name == L2.norm:
        return L2(round(L2.default_eps + fraction * (LARGE_L2_EPS - L2.default_eps), 1))
    return None


def _get_unsupported_reason(context: EvaluationContext, threat: ThreatModel) -> str | None:
    """Return why the model's access does not suffice for the verdict under `threat`, or None if it does."""
    needs_scores = get_verdict_definition(threat).uses_gradients and not isinstance(threat, LABEL_ONLY_THREAT_MODELS)
    if needs_scores and context.classifier.returns_labels:
        return f"The model returns only labels, and the search under {threat.norm} needs scores or gradients."
    return None
