"""The three compute budgets at which a study can run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from askvit.studies.declaration import Options


@dataclass(frozen=True)
class Scale:
    """A compute budget.

    Attributes:
        image_limit: The number of test images, or None for all.
        expensive_image_limit: The same for `EXPENSIVE_ATTACKS`.
        query_budget: Queries per image for `QUERY_ATTACKS`.
        attack_settings: Settings that differ from the defaults, by attack name.
    """

    dataset: str
    seed_count: int
    training_options: Options
    image_limit: int | None
    expensive_image_limit: int | None
    query_budget: int
    attack_settings: Mapping[str, str] = field(default_factory=dict)


SCALES = {
    "smoke": Scale(
        dataset="digits",
        seed_count=1,
        training_options={"epochs": 0.2, "attack": "pgd:steps=2"},
        image_limit=8,
        expensive_image_limit=4,
        query_budget=70,
        attack_settings={
            **dict.fromkeys(("bim", "pgd", "di2fgsm", "mdi2fgsm", "deepfool"), "steps=2"),
            "cw": "rounds=2:steps=3:first_c=1",
        },
    ),
    "small": Scale(
        dataset="cifar10",
        seed_count=3,
        training_options={"epochs": 6.0},
        image_limit=1000,
        expensive_image_limit=200,
        query_budget=1000,
        attack_settings={"cw": "rounds=6:steps=100:first_c=0.1"},
    ),
    "paper": Scale(
        dataset="mini-imagenet",
        seed_count=3,
        training_options={},
        image_limit=None,
        expensive_image_limit=None,
        query_budget=10_000,
    ),
}
