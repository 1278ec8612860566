import pytest

from askvit.attacks.stages import Stage, StageKind


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (Stage(StageKind.EVALUATION), "evaluating"),
        (Stage(StageKind.GRADIENT_FREE_SEARCH, attack_index=0), "gradient-free-0"),
        (Stage(StageKind.GRADIENT_CHECK, attack_index=1, threat_index=0), "checking-0-1"),
        (Stage(StageKind.EXTENDED_GRADIENT_CHECK, attack_index=1, threat_index=2), "widening-2-1"),
        (Stage(StageKind.ESCALATION, attack_index=1), "escalating-1"),
    ],
)
def test_stage_keeps_its_stored_key(stage, expected):
    assert stage.key == expected
