"""The training loop, from the current step of a run to the end of its budget."""

import math
import time

from askvit.errors import InputError, format_option
from askvit.runtime.rng import fork_all_rngs, make_generator
from askvit.storage.serialization import ProgressCallback
from askvit.training import schedules
from askvit.training.batches import DROPOUT_STREAM, TrainBatch
from askvit.training.compilation import compile_run, should_compile
from askvit.training.run import TrainingRun
from askvit.training.signals import defer_signals

MAX_CONSECUTIVE_SKIPS = 10  # batches whose loss or gradient is not finite
MAX_VALIDATIONS = 20
TRAINING_IMAGES_PER_VALIDATION_IMAGE = 40  # between two validations, under a budget in minutes
CHECKPOINT_INTERVAL_SECONDS = 120
INTERRUPTED_STATUS = "Stopped and saved. The same command resumes"


def run_training_loop(run: TrainingRun, progress: ProgressCallback) -> None:
    """Train until the budget is used, with periodic validations and checkpoints.

    Raises:
        InputError: If the loss stays non-finite, an explicit compilation fails, or a file cannot be written.
        KeyboardInterrupt: If a signal stopped the run. It is saved first.
    """
    state = run.state
    distributed = run.trainer.distributed
    if state.is_finished:  # it was killed while writing its last files
        run.save_files()
        return
    if should_compile(run):
        progress("Compiling", state.progress)
        compile_run(run)
    run.trainer.wrap_ddp()

    status = f"Resuming at epoch {run.epoch:.3g}" if state.step else "Training"
    start_time = time.monotonic() - state.seconds
    last_save_seconds = state.seconds
    with defer_signals() as received_signals:
        for batch in run.iterate_batches():
            _train_on_batch(run, batch)
            # All processes use the main process's clock, and stop together.
            local_seconds = (time.monotonic() - start_time) * distributed.is_main_process
            state.seconds, signal_count = distributed.all_reduce_sum(local_seconds, len(received_signals))
            previous_progress = state.progress
            state.progress = _compute_progress(run)
            if run.recipe.ema:
                run.trainer.update_ema(schedules.get_ema_weight(previous_progress, state.progress, run.recipe.ema))

            is_validation_due = _is_validation_due(run, previous_progress)
            if is_validation_due:
                status = run.run_validation()
            if is_validation_due or signal_count or state.seconds > last_save_seconds + CHECKPOINT_INTERVAL_SECONDS:
                run.save_files()
                last_save_seconds = state.seconds
            if signal_count and not state.is_finished:
                status = INTERRUPTED_STATUS
            progress(status, state.progress)
            if signal_count or state.is_finished:
                distributed.all_reduce_sum(0)  # a barrier, since torchrun terminates all processes when one exits
                break
    if not state.is_finished:
        raise KeyboardInterrupt


def _train_on_batch(run: TrainingRun, batch: TrainBatch) -> None:
    state = run.state
    recipe = run.recipe
    schedule_progress = state.progress
    if not recipe.minutes:
        schedule_progress = (state.step + 0.5) / _count_total_steps(run)
    lr = recipe.lr * schedules.LR_SCHEDULES[recipe.schedule](schedule_progress)
    threats = run.get_training_threats(schedule_progress)
    dropout_generator = make_generator(run.options.seed, DROPOUT_STREAM, state.step, run.trainer.distributed.rank)
    with fork_all_rngs(dropout_generator.initial_seed(), run.trainer.classifier.device):
        state.record_step(run.trainer.train_step(batch, threats, recipe, lr))
    if state.consecutive_skipped_count == MAX_CONSECUTIVE_SKIPS:
        raise InputError(
            f"The loss was not finite for {MAX_CONSECUTIVE_SKIPS} consecutive batches with "
            f"{format_option('lr', recipe.lr)}. Try a lower value."
        )


def _count_total_steps(run: TrainingRun) -> int:
    return max(round((run.recipe.epochs or 0) * run.steps_per_epoch), 1)


def _compute_progress(run: TrainingRun) -> float:
    if run.recipe.minutes:
        return min(run.state.seconds / (60 * run.recipe.minutes), 1)
    return min(run.state.step / _count_total_steps(run), 1)


def _is_validation_due(run: TrainingRun, previous_progress: float) -> bool:
    """Return whether the last step completed an epoch or a minute, or a `MAX_VALIDATIONS`-th of a longer budget."""
    state = run.state
    validation_count = min(math.ceil(run.recipe.epochs or run.recipe.minutes or 1), MAX_VALIDATIONS)
    previous_interval = math.floor(previous_progress * validation_count + 1e-9)
    current_interval = math.floor(state.progress * validation_count + 1e-9)
    if current_interval <= previous_interval:
        return False
    if not run.recipe.minutes or state.is_finished:
        return True
    # On a slow machine, a validation every minute would take a fifth of the budget.
    last_validation_epoch = state.history[-1]["epoch"] if state.history else 0
    min_epochs = min(1, TRAINING_IMAGES_PER_VALIDATION_IMAGE * len(run.data.validation) / len(run.data.training))
    return run.epoch - last_validation_epoch >= min_epochs
