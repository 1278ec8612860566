"""Runs the verdict's masking test on the shards of an evaluation."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from askvit.attacks import Attack
from askvit.attacks.runner import AttackRunner
from askvit.attacks.stages import Stage, StageKind
from askvit.attacks.state import mask_to_indices
from askvit.attacks.suites.masking import MaskingTest
from askvit.evaluation.result import AttackResult
from askvit.evaluation.scheduler import Scheduler
from askvit.evaluation.tasks import AttackTask, run_direct_attack
from askvit.threat_models.base import ThreatModel


@dataclass(frozen=True)
class ScheduledMaskingTest(MaskingTest):
    scheduler: Scheduler
    attack_index: int

    @classmethod
    def create(cls, scheduler: Scheduler, runner: AttackRunner, task: AttackTask) -> ScheduledMaskingTest:
        diagnostics = scheduler.result.attacks[task.attack_index].diagnostics
        return cls(runner, task.threat_models, diagnostics, scheduler, task.attack_index)

    @property
    def attack_result(self) -> AttackResult:
        return self.scheduler.result.attacks[self.attack_index]

    def get_seconds_per_pass(self) -> float:
        pass_counter = self.attack_result.pass_counter
        pass_count = pass_counter.forward + pass_counter.backward
        return self.attack_result.seconds / pass_count / self.scheduler.distributed_context.world_size

    def get_robust_indices(self, threat: ThreatModel, has_gradient: bool) -> Tensor:
        is_robust = self.scheduler.result.clean & ~self.attack_result.is_broken_at(threat)
        is_selected = self.attack_result.has_zero_gradient != has_gradient
        return mask_to_indices(is_robust & is_selected)

    def run_attack(self, kind: StageKind, attack: Attack, indices: Tensor, threat_index: int | None) -> None:
        threat_models = self.threat_models
        if threat_index is not None:
            threat_models = [threat_models[threat_index]]
        task = AttackTask(self.attack_index, partial(run_direct_attack, self.runner, attack), threat_models)
        self.scheduler.run_stage(Stage(kind, self.attack_index, threat_index), [task], indices)
