"""The counters and the validation history of a run."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from askvit.training.validation import ValidationMetrics

# The checkpoint's key for each field whose name differs from it.
STORED_KEYS = {"progress": "spent", "skipped_count": "skipped", "consecutive_skipped_count": "skipped_in_a_row"}


@dataclass
class TrainState:
    step: int = 0
    seconds: float = 0.0
    progress: float = 0.0  # the fraction of the budget that is used
    skipped_count: int = 0  # batches whose loss or gradient was not finite
    consecutive_skipped_count: int = 0
    warmup_start: float = 0.0  # the progress at which eps last began to rise from 0
    losses: list[float] = field(default_factory=list)  # since the last validation
    history: list[ValidationMetrics] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return self.progress == 1

    def record_step(self, loss: float | None) -> None:
        """Count one step. `loss` is None if the batch was skipped."""
        self.step += 1
        if loss is None:
            self.skipped_count += 1
            self.consecutive_skipped_count += 1
        else:
            self.losses.append(loss)
            self.consecutive_skipped_count = 0

    def to_dict(self) -> dict[str, Any]:
        return {STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}

    @classmethod
    def from_dict(cls, stored_state: dict[str, Any]) -> Self:
        field_names = {key: name for name, key in STORED_KEYS.items()}
        return cls(**{field_names.get(key, key): value for key, value in stored_state.items()})
