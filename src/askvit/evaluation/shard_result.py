"""What the attacks found in one shard."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from askvit.attacks.predictions import Predictions
from askvit.report.pictures import Picture


@dataclass(frozen=True, kw_only=True)
class AttackOutcome:
    """What one attack found in one shard at one eps. `AttackResult` accumulates the fields, and describes them.

    Each tensor is on the CPU and has one entry for each of `image_indices`.
    """

    attack_index: int  # into `Result.attacks`
    image_indices: Tensor  # into the images of the evaluation
    broken: Tensor
    is_successful: Tensor
    has_zero_gradient: Tensor
    is_rejected: Tensor
    min_distance: Tensor
    distance: Tensor
    predictions: Predictions  # on the example, or else on the strongest candidate
    examples: Tensor | None  # (N, C, H, W), if the evaluation keeps them
    details: dict[str, Tensor]
    queries: Tensor
    broken_by: dict[str, int]
    diagnostics: dict[str, int]
    forward_count: int
    backward_count: int
    seconds: float


@dataclass(frozen=True)
class ShardResult:
    predictions: Predictions  # on the clean images
    outcomes: list[AttackOutcome]
    pictures: list[Picture]


def serialize_shard(shard_result: ShardResult) -> dict[str, Any]:
    """Return `shard_result` as tensors and plain values, which `torch.load` reads with `weights_only`."""
    outcomes = [vars(outcome) | {"predictions": vars(outcome.predictions)} for outcome in shard_result.outcomes]
    return {"predictions": vars(shard_result.predictions), "outcomes": outcomes, "pictures": shard_result.pictures}


def deserialize_shard(record: dict[str, Any]) -> ShardResult:
    outcomes = [
        AttackOutcome(**outcome | {"predictions": Predictions(**outcome["predictions"])})
        for outcome in record["outcomes"]
    ]
    return ShardResult(Predictions(**record["predictions"]), outcomes, record["pictures"])
