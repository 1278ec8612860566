"""The named recipes, and how the user's options and the data complete one."""

from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from enum import Enum, auto
from typing import Any

from torch import Tensor

from askvit.errors import InputError, format_option, require_choice
from askvit.options import Recipe, TrainOptions
from askvit.threat_models.base import ThreatModel
from askvit.training.balancing import is_imbalanced
from askvit.training.methods.base import METHODS, make_method
from askvit.training.optimizer import OPTIMIZER_NAMES
from askvit.training.schedules import LR_SCHEDULES


class InitialWeights(Enum):
    UNTRAINED = auto()
    NON_ROBUST = auto()  # trained without an attack, and now to be trained with one
    TRAINED = auto()


# At a fine-tuning rate, non-robust weights only overfit to the training attack, so Muon takes a higher one.
MUON_PEAK_LR = {InitialWeights.UNTRAINED: 6e-3, InitialWeights.NON_ROBUST: 4e-3, InitialWeights.TRAINED: 6e-4}
ADAM_PEAK_LR = {InitialWeights.UNTRAINED: 2e-3, InitialWeights.NON_ROBUST: 2e-4, InitialWeights.TRAINED: 2e-4}
# The size of a step does not depend on the weights, whose scale differs tenfold between pretrained models. So trained
# weights get at most this multiple of their root mean square.
MAX_RELATIVE_LR = 0.04
# At that rate a LayerNorm network loses its pretrained features, and a small data set cannot restore them.
MAX_RELATIVE_LAYER_NORM_LR = 0.0064

MIN_DEFAULT_BATCH_SIZE = 8
MAX_DEFAULT_BATCH_SIZE = 128
MIN_STEPS_PER_EPOCH = 16
MAX_MICROBATCH_ACTIVATIONS = 2**29  # 2 GB in fp32
MIN_MICROBATCH_SIZE = 2  # for BatchNorm
SMALL_DATASET_SIZE = MAX_DEFAULT_BATCH_SIZE * MIN_STEPS_PER_EPOCH  # fewer images get a smaller batch by default
SMALL_DATASET_TRADES_STEPS = 2


_PAPER_RECIPE = Recipe(
    optimiser="adamw", schedule="step", eps_warmup=0, guard=False, clip=0, shift=False, flip=False, balance=False
)
RECIPES = {
    "default": Recipe(),
    "ask-vit": replace(
        _PAPER_RECIPE,
        objective="mixed",
        lr=5e-4,
        epochs=100,
        batch_size=32,
        patch_crop=True,
        patch_noise=True,
        patch_flip=True,
    ),
    "resnet-se-vit": replace(_PAPER_RECIPE, objective="plain", lr=0.02, epochs=150, batch_size=64),
}


def resolve_recipe(options: TrainOptions) -> Recipe:
    """Return the recipe named by `options.recipe`, overridden by the options that are not None.

    Raises:
        InputError: If a name is unknown, or the training method does not accept an option or its value.
    """
    require_choice("recipe", options.recipe, RECIPES)
    overrides = {field.name: value for field in fields(Recipe) if (value := getattr(options, field.name)) is not None}
    recipe = replace(RECIPES[options.recipe], **overrides)
    if recipe.minutes:
        recipe = replace(recipe, epochs=None)
    method = make_method(recipe)
    require_choice("optimiser", recipe.optimiser, OPTIMIZER_NAMES)
    require_choice("schedule", recipe.schedule, LR_SCHEDULES)
    for name in _list_unused_options(recipe):
        if name in overrides:
            objectives = [objective for objective, other in METHODS.items() if name in other.option_names]
            requirement = " or ".join(format_option("objective", objective) for objective in objectives)
            raise InputError(
                f"{format_option(name, overrides[name])} needs {requirement}, got "
                f"{format_option('objective', recipe.objective)}."
            )
    return method.validate_recipe()


def adapt_objective(
    recipe: Recipe,
    options: TrainOptions,
    threats: Sequence[ThreatModel],
    labels: Tensor,
    initial_weights: InitialWeights,
) -> Recipe:
    """Return `recipe`, with TRADES if it hardens non-robust weights on few, imbalanced `labels` by the default method.

    There TRADES gains more robust accuracy than it loses clean accuracy. On balanced classes that varies by model.
    """
    has_default_method = options.recipe == "default" and not (options.objective or options.attack_steps or options.loss)
    has_only_norms = all(threat.is_norm for threat in threats)
    has_rare_classes = len(labels) < SMALL_DATASET_SIZE and is_imbalanced(labels)
    if has_default_method and has_only_norms and has_rare_classes and initial_weights == InitialWeights.NON_ROBUST:
        return replace(recipe, objective="trades", attack_steps=SMALL_DATASET_TRADES_STEPS)
    return recipe


def complete_recipe(
    recipe: Recipe,
    *,
    labels: Tensor,
    channel_count: int,
    activation_count: int,
    microbatch_count: int,
    initial_weights: InitialWeights,
    weight_scale: float,
    uses_only_layer_norm: bool,
) -> Recipe:
    """Fill in `batch_size`, `attack_steps`, `lr` and the flags that `recipe` leaves unset.

    Args:
        recipe: The result of `resolve_recipe`.
        labels: (N,), of the training images.
        channel_count: The channels of an image.
        activation_count: The values that the layers output for one image, over all forward passes of the loss.
        microbatch_count: The forward passes in a step, over all processes.
        initial_weights: Selects the peak learning rate.
        weight_scale: The typical root mean square of a weight matrix, which limits the rate of trained weights.
        uses_only_layer_norm: Lowers that limit on a small data set.

    Raises:
        InputError: If a microbatch would have fewer than `MIN_MICROBATCH_SIZE` images.
    """
    image_count = len(labels)
    is_small = image_count < SMALL_DATASET_SIZE
    min_batch_size = MIN_MICROBATCH_SIZE * microbatch_count
    memory_limit = microbatch_count * MAX_MICROBATCH_ACTIVATIONS // max(activation_count, 1)
    default_batch_size = min(MAX_DEFAULT_BATCH_SIZE, image_count // MIN_STEPS_PER_EPOCH, memory_limit)
    default_batch_size = max(default_batch_size, MIN_DEFAULT_BATCH_SIZE, min_batch_size)
    batch_size = min(max(recipe.batch_size or default_batch_size, MIN_MICROBATCH_SIZE), image_count)
    if batch_size < min_batch_size:
        raise InputError(
            f"{format_option('batch_size', batch_size)} cannot be split into {microbatch_count} microbatches of "
            f"{MIN_MICROBATCH_SIZE} or more images. Lower {format_option('accumulate')} or the number of processes."
        )
    if recipe.flip is None:
        recipe = replace(recipe, flip=channel_count == 3)
    if recipe.balance is None:
        recipe = replace(recipe, balance=is_imbalanced(labels))
    if recipe.freeze_batch_norm is None:
        recipe = replace(recipe, freeze_batch_norm=is_small and initial_weights != InitialWeights.UNTRAINED)
    peak_lrs = MUON_PEAK_LR if recipe.optimiser == "muon" else ADAM_PEAK_LR
    default_lr = peak_lrs[initial_weights]
    if initial_weights != InitialWeights.UNTRAINED and weight_scale:
        max_relative_lr = MAX_RELATIVE_LAYER_NORM_LR if is_small and uses_only_layer_norm else MAX_RELATIVE_LR
        default_lr = min(default_lr, float(f"{max_relative_lr * weight_scale:.2g}"))
    return replace(
        recipe,
        batch_size=batch_size,
        attack_steps=recipe.attack_steps or make_method(recipe).default_attack_steps,
        lr=recipe.lr or default_lr,
    )


def serialize_recipe(recipe: Recipe) -> dict[str, Any]:
    """Return `recipe` as in run.json's config, with None for the options that its method does not read."""
    return asdict(recipe) | dict.fromkeys(_list_unused_options(recipe))


def describe_recipe(recipe: Recipe) -> str:
    """Return the options that are in effect in the completed `recipe`, as in "epochs=10, batch_size=128, flip"."""
    settings = []
    for name, value in serialize_recipe(recipe).items():
        if value is True:
            settings.append(name)
        elif value:
            settings.append(f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}")
    return ", ".join(settings)


def _list_unused_options(recipe: Recipe) -> list[str]:
    used_names = make_method(recipe).option_names
    return [name for method in METHODS.values() for name in method.option_names if name not in used_names]
