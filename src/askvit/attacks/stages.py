"""The stages of an evaluation. Each is one iteration over a set of images."""

import zlib
from dataclasses import dataclass
from enum import Enum


class StageKind(Enum):
    """The values name the checkpoint's files and seed the random streams, so they must not change."""

    EVALUATION = "evaluating"
    GRADIENT_FREE_SEARCH = "gradient-free"
    GRADIENT_CHECK = "checking"
    EXTENDED_GRADIENT_CHECK = "widening"
    ESCALATION = "escalating"


PROGRESS_DESCRIPTIONS = {
    StageKind.EVALUATION: "Evaluating",
    StageKind.GRADIENT_FREE_SEARCH: "Searching without gradients",
    StageKind.GRADIENT_CHECK: "Checking the gradients",
    StageKind.EXTENDED_GRADIENT_CHECK: "Checking the gradients",
    StageKind.ESCALATION: "Escalating",
}


@dataclass(frozen=True)
class Stage:
    kind: StageKind
    attack_index: int | None = None  # into `Result.attacks`, if the stage continues one attack
    threat_index: int | None = None  # into that attack's threat models, if the stage runs at one eps

    @property
    def key(self) -> str:
        """The stored name, which is unique within an evaluation."""
        parts = (self.kind.value, self.threat_index, self.attack_index)
        return "-".join(str(part) for part in parts if part is not None)

    def get_stream_index(self, shard_index: int) -> int:
        """Return the index of a shard's random stream. Each stage has streams of its own."""
        if self.kind is StageKind.EVALUATION:
            return shard_index
        return zlib.crc32(self.key.encode()) + shard_index

    @property
    def description(self) -> str:
        """The text for the progress callback."""
        return PROGRESS_DESCRIPTIONS[self.kind]
