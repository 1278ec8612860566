import pytest
import torch
from attack_cases import run_attack
from helpers import Linear, make_cnn
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from pyautoattack.fab_pt import FABAttack_PT

import askvit
from askvit.attacks import APGD, APGDT, FAB, Square
from askvit.attacks.suites import autoattack

PARITY_STEPS = 15


def test_stages_have_standard_settings():
    expected_stages = (
        APGD(steps=100, restarts=1),
        APGDT(steps=100, targets=9),
        FAB(steps=100, targets=9),
        Square(queries=5000, first_area=0.8, rescale=False),
    )

    assert expected_stages == tuple(autoattack.STAGES["standard"].values())


@pytest.mark.parametrize(("num_classes", "norm"), [(2, "linf"), (3, "linf"), (4, "l2"), (8, "linf")])
def test_autoattack_is_exact_below_ten_classes(num_classes, norm, monkeypatch):
    stages = (APGD(steps=20), APGDT(steps=20), FAB(steps=5), Square(queries=50))
    monkeypatch.setitem(autoattack.STAGES, "standard", {stage.name: stage for stage in stages})
    model = Linear(num_classes, count=40)
    eps = model.get_median_eps(norm)

    result = askvit.evaluate(model, model.data, eps=eps, norm=norm, attacks="autoattack")

    assert torch.equal(result.robust, model.compute_distances(norm) > eps)
    assert result.reliable
    assert not result.warnings


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.004), ("L2", 0.06)])
@pytest.mark.parametrize(
    ("attack_class", "reference_class", "reference_options"),
    [
        (APGD, APGDAttack, {}),
        (APGDT, APGDAttack_targeted, {"n_target_classes": 3}),
        (FAB, FABAttack_PT, {"n_target_classes": 3, "targeted": True}),
    ],
    ids=["apgd", "apgd-t", "fab"],
)
def test_stage_breaks_same_images_as_pyautoattack(attack_class, reference_class, reference_options, norm, eps):
    model, (images, labels) = make_cnn()
    reference = reference_class(
        model, n_iter=PARITY_STEPS, n_restarts=1, norm=norm, eps=eps, seed=0, device="cpu", **reference_options
    )
    expected_broken = model(reference.perturb(images, labels)).argmax(1) != labels

    output = run_attack(model, (images, labels), attack_class(steps=PARITY_STEPS), eps, norm)

    assert 4 <= expected_broken.sum() <= 20
    assert (output.broken != expected_broken).sum() <= 1  # the random starts differ
