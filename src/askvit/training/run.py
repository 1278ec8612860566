"""A training run: its validations, its checkpoint and its record on disk."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from askvit import __version__
from askvit.errors import InputError, format_option
from askvit.models import runs
from askvit.models.identity import record_probe_logits, verify_probe_logits
from askvit.models.runs import Snapshot
from askvit.models.weights import StateDict, copy_state
from askvit.options import Recipe, TrainOptions
from askvit.report.training import describe_validation, write_scalars, write_training_report
from askvit.runtime.rng import fork_all_rngs
from askvit.storage.resume_state import write_resume_state
from askvit.storage.serialization import RUN_FILE, write_record
from askvit.threat_models.base import ThreatModel
from askvit.training import schedules, validation
from askvit.training.balancing import compute_effective_count
from askvit.training.batches import TrainBatch, iterate_batches
from askvit.training.checkpoint import CHECKPOINT_FILE
from askvit.training.logit_adjustment import adjust_head_bias
from askvit.training.methods.base import make_method
from askvit.training.preparation import TrainingData
from askvit.training.recipes import serialize_recipe
from askvit.training.state import TrainState
from askvit.training.threats import scale_threats
from askvit.training.trainer import Trainer
from askvit.training.user_functions import Fingerprint, verify_fingerprints

# Before either, a model that predicts a single class is only undertrained.
MIN_COLLAPSE_EPOCHS = 3
MIN_COLLAPSE_STEPS = 100
COLLAPSE_LR_FACTOR = 0.5
COLLAPSE_WARMUP_FRACTION = 0.5  # of the remaining budget


@dataclass(kw_only=True)
class TrainingRun:
    directory: Path
    request: dict[str, Any]  # the arguments that identify the run
    options: TrainOptions
    data: TrainingData
    threats: Sequence[ThreatModel]
    trainer: Trainer
    initial_recipe: Recipe
    recipe: Recipe  # differs from `initial_recipe` after the guard has responded
    source_notes: tuple[str, ...]  # how the initial weights were loaded
    notes: Sequence[str]  # about the data
    fingerprints: dict[str, Fingerprint]  # of the user's functions
    initial_state: StateDict  # the weights to roll back to, until a validation finds more than a single class
    state: TrainState = field(default_factory=TrainState)
    best_snapshot: Snapshot = field(default_factory=lambda: Snapshot({}, None))
    last_snapshot: Snapshot = field(default_factory=lambda: Snapshot({}, None))

    @property
    def steps_per_epoch(self) -> int:
        return sum(map(len, self.data.image_sets)) // self.recipe.batch_size

    @property
    def epoch(self) -> float:
        return self.state.step / self.steps_per_epoch

    def iterate_batches(self) -> Iterator[TrainBatch]:
        """Yield batches from the current step on."""
        return iterate_batches(
            self.data.image_sets,
            self.data.preprocessing,
            self.trainer.classifier,
            self.trainer.distributed,
            self.recipe.batch_size,
            self.options.seed,
            self.state.step,
            bool(self.recipe.balance),
        )

    def get_training_threats(self, progress: float) -> list[ThreatModel]:
        """Return the threat models with the eps that the warm-up gives at `progress`."""
        eps_fraction = schedules.get_eps_fraction(progress - self.state.warmup_start, self.recipe.eps_warmup)
        return scale_threats(self.threats, eps_fraction)

    def load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the state in `checkpoint`.

        Raises:
            InputError: If the model or a user's function differs from the one that `checkpoint` was saved with.
        """
        verify_fingerprints(self.fingerprints, checkpoint.get("fingerprints", {}), str(self.directory))
        probe_logits = checkpoint.get("probe_logits", {})
        self.trainer.load_state_dict(checkpoint["learner"])
        verify_probe_logits(self.data.model, probe_logits.get("learner"), str(self.directory))
        self.state = TrainState.from_dict(checkpoint["course"])
        self.recipe = Recipe(**checkpoint["recipe"])
        self.initial_state = checkpoint.get("initial", {})
        self.best_snapshot = Snapshot(checkpoint["best"], probe_logits.get("best"))
        self.last_snapshot = Snapshot(checkpoint["last"], probe_logits.get("last"))

    def run_validation(self) -> str:
        """Validate, keep the best weights and respond to a failure of training. Return a status line."""
        state = self.state
        training_threats = self.get_training_threats(state.progress)
        with (
            fork_all_rngs(self.options.seed, self.trainer.classifier.device),
            self.trainer.use_ema_weights(self.iterate_batches(), training_threats, self.recipe) as weights,
        ):
            logit_adjustment = 0.0
            if self.recipe.balance and not self.data.model.metadata.sigma:  # it is fitted on images without noise
                logit_adjustment = adjust_head_bias(self.data, self.trainer.distributed)
                weights = copy_state(self.trainer.network)
            metrics = validation.validate_model(
                self.data, self.threats, self.options, self.trainer.distributed, bool(self.recipe.balance)
            )
            self.last_snapshot = Snapshot(weights, record_probe_logits(self.data.model))
        metrics |= {
            "epoch": round(self.epoch, 3),
            "seconds": round(state.seconds, 1),
            "loss": fmean(state.losses) if state.losses else None,
            "logit_adjustment": logit_adjustment,
            "attack_steps": self.recipe.attack_steps,
            "sigma": self.data.model.metadata.sigma,
        }
        state.history.append(metrics)
        state.losses = []
        if validation.select_best_validation(state.history, self.recipe) == len(state.history) - 1:
            self.best_snapshot = self.last_snapshot
        metrics["collapsed"] = self._is_overfitted()
        metrics["next_attack_steps"] = None
        if metrics["collapsed"]:
            metrics["next_attack_steps"] = self._recover_from_overfitting()
        if not metrics.get("single_class"):
            self.initial_state = {}
        elif self._is_guarding_against_collapse() and not self._is_warming_up() and not state.is_finished:
            metrics["next_lr"] = self._recover_from_class_collapse()
        if self.options.tensorboard and self.trainer.distributed.is_main_process:
            write_scalars(self.directory, state.step, metrics)
        return describe_validation(metrics, bool(self.threats[0].eps))

    def require_several_classes(self) -> None:
        """Raise InputError if the best weights of this finished run predict a single class despite the guard."""
        history = self.state.history
        best_metrics = history[validation.select_best_validation(history, self.recipe)]
        if not best_metrics.get("single_class") or not self._is_guarding_against_collapse():
            return
        remedies = f"more {format_option('epochs')}, another {format_option('lr')} or pretrained weights"
        if self.threats[0].eps:
            remedies = f"a smaller budget than {self.threats[0]}, {remedies}"
        raise InputError(
            f"Training failed: the model predicted a single class at every validation. Try {remedies}. "
            f"{self.directory} holds the curves and the collapsed weights."
        )

    def save_files(self) -> None:
        """Write the checkpoint and then the files derived from it. A finished run's checkpoint is deleted last.

        Raises:
            InputError: If a file cannot be written.
        """
        if not self.trainer.distributed.is_main_process:
            return
        checkpoint = self._build_checkpoint()
        try:
            write_resume_state(self.directory / CHECKPOINT_FILE, checkpoint)
            if self.state.history:
                snapshots = {runs.LAST_WEIGHTS_FILE: self.last_snapshot, runs.BEST_WEIGHTS_FILE: self.best_snapshot}
                runs.write_model_files(self.directory, self.data.model.metadata, snapshots, self.state.is_finished)
                write_record(self.directory / RUN_FILE, self._build_record())
                write_training_report(self.directory)
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.directory}: {error.strerror}. The last checkpoint is intact. Fix the cause, "
                "and the same command resumes."
            ) from error
        if self.state.is_finished:
            (self.directory / CHECKPOINT_FILE).unlink()

    def _is_warming_up(self) -> bool:
        return self.state.progress <= self.state.warmup_start + self.recipe.eps_warmup

    def _is_guarding_against_collapse(self) -> bool:
        return self.recipe.guard and (self.epoch >= MIN_COLLAPSE_EPOCHS or self.state.step >= MIN_COLLAPSE_STEPS)

    def _recover_from_class_collapse(self) -> float:
        """Roll back to weights that had not collapsed, and repeat the eps warm-up at a lower rate. Return that rate."""
        self.trainer.roll_back(self.initial_state or self.best_snapshot.state)
        self.state.warmup_start = self.state.progress
        eps_warmup = COLLAPSE_WARMUP_FRACTION * (1 - self.state.progress)
        self.recipe = replace(self.recipe, lr=COLLAPSE_LR_FACTOR * self.recipe.lr, eps_warmup=eps_warmup)
        return self.recipe.lr

    def _is_overfitted(self) -> bool:
        # During the warm-up, validation attacks with a larger eps than training does.
        if self._is_warming_up() or not make_method(self.recipe).detects_overfitting:
            return False
        image_count = compute_effective_count(self.data.validation.labels, bool(self.recipe.balance))
        return validation.detect_catastrophic_overfitting(self.state.history, image_count)

    def _recover_from_overfitting(self) -> int | None:
        """Roll back to the best weights with a stronger attack. Return its steps, or None if nothing changes."""
        if not self.recipe.guard or self.state.is_finished:
            return None
        stronger_recipe = make_method(self.recipe).strengthen_attack()
        if stronger_recipe is None:
            return None
        self.recipe = stronger_recipe
        self.trainer.roll_back(self.best_snapshot.state)
        return stronger_recipe.attack_steps

    def _build_checkpoint(self) -> dict[str, Any]:
        return {
            "request": self.request,
            "data_version": self.data.data_version,
            "first_recipe": asdict(self.initial_recipe),
            "recipe": asdict(self.recipe),
            "course": self.state.to_dict(),
            "learner": self.trainer.state_dict(),
            "best": self.best_snapshot.state,
            "last": self.last_snapshot.state,
            "initial": self.initial_state,
            "fingerprints": self.fingerprints,
            "probe_logits": {
                "learner": record_probe_logits(self.data.model),
                "best": self.best_snapshot.probe_logits,
                "last": self.last_snapshot.probe_logits,
            },
        }

    def _build_record(self) -> dict[str, Any]:
        config = self.options.to_dict() | serialize_recipe(self.initial_recipe)
        config |= {
            "norm": self.threats[0].norm,
            "eps": self.threats[0].eps,
            "device": str(self.trainer.classifier.device),
            "compile": self.trainer.is_compiled,
            "processes": self.trainer.distributed.world_size,
        }
        return {
            "askvit_version": __version__,
            "finished": self.state.is_finished,
            "model": runs.serialize_metadata(self.data.model.metadata),
            "config": config,
            "threats": [threat.to_dict() for threat in self.threats],
            "images": {
                "training": len(self.data.training),
                "validation": len(self.data.validation),
                "held_out": self.data.held_out_count,
                "examples": sum(map(len, self.data.examples)),
            },
            "notes": self.notes,
            "source_notes": self.source_notes,
            "skipped_batches": self.state.skipped_count,
            "history": self.state.history,
            "best": validation.select_best_validation(self.state.history, self.recipe),
        }
