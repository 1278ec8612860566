"""Every attack with a small budget, and a function that runs one."""

from askvit.attacks.registry import resolve_attacks
from askvit.attacks.runner import AttackRunner
from askvit.classifiers.wrapping import wrap_classifier
from askvit.threat_models.registry import make_threat_model

ATTACK_SPECS = [
    "fgsm",
    "bim",
    "pgd:restarts=2:loss=margin",
    "di2fgsm",
    "mdi2fgsm",
    "cw:rounds=4:steps=20:first_c=0.1",
    "deepfool",
    "rgf:queries=120:probes=10",
    "prgf:queries=120:probes=10:subspace=true",
    "parsimonious:queries=150",
    "apgd:steps=10",
    "apgd-t:steps=10",
    "fab:steps=5",
    "square:queries=80",
    "rays:queries=120",
    "cgba:queries=240",
]
SPARSE_ONLY_SPECS = ["spgd:steps=60", "sparse-rs:queries=300"]  # for neither Linf nor L2
SPEC_NORM_PAIRS = [
    (spec, norm)
    for spec in ATTACK_SPECS
    for norm in ("linf", "l2")
    if isinstance(make_threat_model(norm=norm), resolve_attacks(spec)[0].supported_threat_models)
]


def run_attack(model, data, spec, eps, norm="linf", **options):
    """Return the `AttackOutput` of `spec` on `data`, with `model` as its own surrogate."""
    images, labels = data
    with wrap_classifier(model, images) as classifier:
        runner = AttackRunner(classifier, make_threat_model(eps, norm), surrogate=classifier)
        return runner.run(resolve_attacks(spec)[0], images, labels, 0, **options)
