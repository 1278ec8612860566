"""`askvit.train`."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from askvit.classifiers.wrapping import SAMPLE_SIZE, wrap_classifier
from askvit.data.splits import resolve_data_path
from askvit.errors import InputError, format_option, require_package
from askvit.models import runs
from askvit.models.loading import ModelSource
from askvit.models.metadata import Model, attach_metadata
from askvit.models.weights import copy_state
from askvit.options import Recipe, TrainOptions
from askvit.runtime.distributed import DistributedContext, init_distributed
from askvit.runtime.precision import should_use_bf16
from askvit.runtime.rng import fork_seeded_rng
from askvit.storage.config import read_config
from askvit.storage.locking import lock_directory
from askvit.storage.serialization import ProgressCallback, ignore_progress
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.registry import split_threat_specs
from askvit.training.augment import has_soft_labels
from askvit.training.checkpoint import (
    get_default_directory,
    read_checkpoint,
    read_checkpoint_summary,
    require_unfinished,
)
from askvit.training.loop import run_training_loop
from askvit.training.methods.base import make_method
from askvit.training.preparation import TrainingData, prepare_training_data
from askvit.training.pretrained import (
    compute_weight_scale,
    fit_head,
    has_trained_layers,
    is_above_chance,
    uses_only_layer_norm,
)
from askvit.training.recipes import (
    InitialWeights,
    adapt_objective,
    complete_recipe,
    describe_recipe,
    resolve_recipe,
    serialize_recipe,
)
from askvit.training.run import TrainingRun
from askvit.training.threats import describe_threat_specs, make_training_threats
from askvit.training.trainer import Trainer
from askvit.training.user_functions import UserFunctions, UserLoss, UserTransform
from askvit.training.validation import describe_validation_size

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "ask_vit_nano"
MACHINE_OPTIONS = ("device", "precision", "accumulate", "compile", "tensorboard")  # may change when a run resumes


def train(
    model: ModelSource | None = None,
    data: Any = None,
    *,
    out: str | PathLike[str] | None = None,
    config: str | PathLike[str] | None = None,
    switches: dict[str, Any] | None = None,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> Model:
    """Train a model adversarially, and write a run directory.

    The same call resumes an unfinished run. Under `torchrun`, all processes must make this call.

    Args:
        model: A registered name (ask_vit_nano by default), a run directory, timm:NAME, hf:ORG/NAME, file.py:function,
            or a module. A module is trained in place.
        data: A path to labeled images, the name of a data set, a torch Dataset, or a pair of images and labels.
        out: The run directory. By default one under runs/ that is named after the arguments.
        config: A TOML file of arguments. Those of this call take precedence.
        switches: Constructor keywords of the network, such as `{"mixer": "se"}`.
        progress: Called with a status line and the completed fraction.
        **options: The fields of `askvit.options.TrainOptions`, such as eps and epochs. `loss`, `transform` and
            `threat` also take functions, and `threat` a list.

    Returns:
        The model in eval mode, with the weights of its best validation.

    Raises:
        InputError: If an argument is invalid, `out` holds a finished or different run or cannot be written, the loss
            stays non-finite, the model collapses into a single class, or `compile=True` fails.
        KeyboardInterrupt: If Ctrl-C stopped the run. It is saved first.
    """
    overrides = {"model": model, "data": data, "out": out} | options
    arguments = read_config(Path(config)) if config else {}
    arguments |= {name: value for name, value in overrides.items() if value is not None}
    source = arguments.pop("model", DEFAULT_MODEL)
    data = arguments.pop("data", None)
    out = arguments.pop("out", None)
    switches = arguments.pop("switches", {}) | (switches or {})
    functions = UserFunctions(UserLoss.load(arguments.get("loss")), UserTransform.load(arguments.get("transform")))
    arguments |= functions.get_names()
    threat_specs = split_threat_specs(arguments["threat"]) if "threat" in arguments else []
    train_options = replace(TrainOptions(**arguments), threat=describe_threat_specs(threat_specs) or None)
    distributed = init_distributed()

    # Invalid arguments are reported before any image is read.
    recipe = resolve_recipe(train_options)
    train_options = replace(train_options, norm=train_options.norm or make_method(recipe).default_norm)
    threats = make_training_threats(threat_specs, train_options, make_method(recipe).is_adversarial)
    if data is None:
        raise InputError(f"{format_option('data')} is required: it gives the images to train on.")
    if train_options.tensorboard:
        require_package("tensorboard", format_option("tensorboard", True))
    request = _build_request(source, train_options, switches, threats)
    directory = distributed.broadcast_object(_resolve_directory(out, request, data))
    require_unfinished(directory)

    checkpoint_summary = None
    if distributed.is_main_process:
        checkpoint_summary = read_checkpoint_summary(directory)
    checkpoint_summary = distributed.broadcast_object(checkpoint_summary)
    with fork_seeded_rng(train_options.seed, torch.device("cpu")):
        training_data = prepare_training_data(source, data, train_options, switches, progress, checkpoint_summary)
    request |= {"data": training_data.digest}
    threats = make_training_threats(
        threat_specs,
        train_options,
        make_method(recipe).is_adversarial,
        default=training_data.model.metadata.threat,
        shape=training_data.preprocessing.shape,
    )
    if threat_specs:  # the record of a user's function has a digest of its behavior
        request |= {"threat": [threat.to_dict() for threat in threats]}
    return _train_model(
        source, training_data, recipe, threats, functions, train_options, request, directory, distributed, progress
    )


def _train_model(
    source: ModelSource,
    data: TrainingData,
    recipe: Recipe,
    threats: Sequence[ThreatModel],
    functions: UserFunctions,
    options: TrainOptions,
    request: dict[str, Any],
    directory: Path,
    distributed: DistributedContext,
    progress: ProgressCallback,
) -> Model:
    """Start or resume the run in `directory`, and return `data.model` with its best weights."""
    model = data.model
    sample = data.training[:SAMPLE_SIZE].read(data.preprocessing)
    microbatch_count = distributed.world_size * options.accumulate

    with wrap_classifier(model, sample, seed=options.seed) as classifier, ExitStack() as locks:
        for threat in threats:
            make_method(recipe).check_compatibility(classifier, threat)
        sample = classifier.to_device(sample)
        fingerprints = functions.compute_fingerprints(classifier, sample, has_soft_labels(recipe))
        has_trained_head = model.metadata.is_trained is not False and is_above_chance(data, classifier)
        initial_weights = _classify_initial_weights(model, has_trained_head, recipe, threats)
        has_trained_head, initial_weights = distributed.broadcast_object((has_trained_head, initial_weights))
        if initial_weights != InitialWeights.UNTRAINED and options.lr is None:
            recipe = replace(recipe, lr=0)  # a paper's rate is for training from scratch
        recipe = adapt_objective(recipe, options, threats, data.training.labels, initial_weights)
        forward_pass_count = make_method(recipe, functions.loss).forward_passes_per_image
        recipe = complete_recipe(
            recipe,
            labels=data.training.labels,
            channel_count=data.preprocessing.shape[0],
            activation_count=forward_pass_count * classifier.activation_count,
            microbatch_count=microbatch_count,
            initial_weights=initial_weights,
            weight_scale=distributed.broadcast_object(compute_weight_scale(model.network)),
            uses_only_layer_norm=uses_only_layer_norm(model.network),
        )
        # The optimized copy shows which memory format and precision the model supports. Training applies those to the
        # model itself, except that the caller's own module keeps the memory format of its weights.
        bf16 = should_use_bf16(options.precision, classifier.device)
        reference_classifier = classifier
        classifier = classifier.optimize_for_attack(sample, bf16)
        if not isinstance(source, nn.Module):
            model.to(memory_format=classifier.memory_format)

        checkpoint = None
        if distributed.is_main_process:
            locks.enter_context(lock_directory(directory))
            require_unfinished(directory)  # another process may have finished the run before the lock was acquired
            checkpoint = read_checkpoint(directory, request)
        checkpoint = distributed.broadcast_object(checkpoint)
        if checkpoint:
            recipe = Recipe(**checkpoint["first_recipe"])
        logger.info("Recipe: %s.", describe_recipe(recipe))
        if threats[0].eps:
            logger.info("Threat model: %s.", "; ".join(map(str, threats)))
        validation_notes = describe_validation_size(data, bool(recipe.balance))
        for note in validation_notes:
            logger.info("%s", note)
        if not checkpoint and not has_trained_head and initial_weights != InitialWeights.UNTRAINED:
            fit_head(data, reference_classifier, bool(recipe.balance))

        source_notes = model.metadata.notes
        model.metadata = replace(model.metadata, name=str(directory), threat=threats[0], is_trained=True, notes=())
        model.metadata = replace(model.metadata, sigma=serialize_recipe(recipe)["sigma"])
        _set_run_status(model, source, is_finished=False)
        microbatch_size = math.ceil(recipe.batch_size / microbatch_count)
        classifier = replace(classifier, module=model, is_training=True, batch_size=microbatch_size)
        run = TrainingRun(
            directory=directory,
            request=request,
            options=options,
            data=data,
            threats=threats,
            trainer=Trainer(classifier, model.network, recipe, distributed, options.accumulate, functions),
            initial_recipe=recipe,
            recipe=recipe,
            source_notes=source_notes,
            notes=[*data.training.notes, *validation_notes],
            fingerprints=fingerprints,
            initial_state=copy_state(model.network),
        )
        if checkpoint:
            run.load_checkpoint(checkpoint)
        run_training_loop(run, progress)

    run.require_several_classes()
    model.network.load_state_dict(run.best_snapshot.state)
    _set_run_status(model, source, is_finished=True)
    model.zero_grad()
    return model.eval()


def _resolve_directory(out: str | PathLike[str] | None, request: dict[str, Any], data: Any) -> Path:
    if out:
        return Path(out).expanduser()
    return get_default_directory(request | {"data": resolve_data_path(data)})


def _classify_initial_weights(
    model: Model, has_trained_head: bool, recipe: Recipe, threats: Sequence[ThreatModel]
) -> InitialWeights:
    """A user's own module does not state whether it is trained, so its accuracy, its head and its weights decide."""
    metadata = model.metadata
    needed_new_head = metadata.is_trained is None and bool(metadata.new_head_classes)
    if not (
        metadata.is_trained or has_trained_head or has_trained_layers(model.network, is_assumed_trained=needed_new_head)
    ):
        return InitialWeights.UNTRAINED
    previous_norm = metadata.threat.norm if metadata.threat and metadata.threat.eps else None
    is_hardened = all(threat.norm == previous_norm for threat in threats)
    if threats[0].eps and make_method(recipe).is_adversarial and not is_hardened:
        return InitialWeights.NON_ROBUST
    return InitialWeights.TRAINED


def _set_run_status(model: Model, source: ModelSource, is_finished: bool) -> None:
    """Replace the warnings of the initial weights with this run's, also on a module that is trained in place."""
    model.metadata = replace(model.metadata, warnings=runs.get_warnings(model.metadata, is_finished))
    if isinstance(source, nn.Module):
        attach_metadata(source, model.metadata)


def _build_request(
    source: ModelSource, options: TrainOptions, switches: dict[str, Any], threats: Sequence[ThreatModel]
) -> dict[str, Any]:
    """Return the arguments that identify a run. Defaults are omitted, so that a later version can add options."""
    defaults = TrainOptions().to_dict()
    request = {
        name: value
        for name, value in options.to_dict().items()
        if value != defaults[name] and name not in MACHINE_OPTIONS
    }
    if options.eps is not None:
        request["eps"] = next((threat for threat in threats if threat.is_norm), threats[0]).eps
    model_name = type(source).__name__ if isinstance(source, nn.Module) else str(source)
    return request | {"model": model_name, "switches": repr(sorted(switches.items()))}
