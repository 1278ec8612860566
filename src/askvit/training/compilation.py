"""Decides whether a run uses `torch.compile`, and handles its failure."""

import logging
import math

from askvit.errors import InputError, format_option, get_first_line
from askvit.runtime.rng import fork_all_rngs
from askvit.training.run import TrainingRun

logger = logging.getLogger(__name__)

# Compilation is amortized in a run of this many minutes, or in one whose layers output this many values in total.
# On a CPU it takes minutes and saves between nothing and a fifth of a step, so only a run of hours is compiled.
MIN_MINUTES_TO_COMPILE = {"cpu": 180, "cuda": 20}
MIN_ACTIVATIONS_TO_COMPILE = {"cpu": 3e12, "cuda": 3e13}


def should_compile(run: TrainingRun) -> bool:
    """Decide from `options.compile` or the budget, and never from a timing, so that a resumed run computes alike."""
    if run.options.compile is not None:
        return run.options.compile
    recipe = run.initial_recipe
    classifier = run.trainer.classifier
    if recipe.minutes:
        return recipe.minutes >= MIN_MINUTES_TO_COMPILE.get(classifier.device.type, math.inf)
    image_count = (recipe.epochs or 0) * run.steps_per_epoch * recipe.batch_size / run.trainer.distributed.world_size
    # In forward passes, the weight update costs 3 and an attack step 2. The thresholds are for one attack step.
    activation_count = image_count * classifier.activation_count * (3 + 2 * recipe.attack_steps) / 5
    return activation_count >= MIN_ACTIVATIONS_TO_COMPILE.get(classifier.device.type, math.inf)


def compile_run(run: TrainingRun) -> None:
    """Compile the model. If that fails and compilation was chosen automatically, log it and stay in eager mode.

    Raises:
        InputError: If it fails and `options.compile` is True.
    """
    with fork_all_rngs(run.options.seed, run.trainer.classifier.device):
        batch = next(run.iterate_batches())
        try:
            run.trainer.compile_model(batch, run.threats, run.recipe)
        except Exception as error:  # the type depends on the backend, and on the user's model
            cause = getattr(error, "inner_exception", error)  # torch's wrapper only names the backend in its first line
            reason = f"{type(cause).__name__}: {get_first_line(cause).rstrip('.')}"
            if run.options.compile:
                raise InputError(
                    f"{format_option('compile', True)} failed with {reason}. Fix that, or train in eager mode with "
                    f"{format_option('compile', False)}."
                ) from error
            logger.warning("torch.compile failed, so the model trains in eager mode. %s", reason)
