"""The model and the images of an evaluation, ready to be attacked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from askvit.adaptive.inspection import Inspection, inspect_model
from askvit.attacks.runner import AttackRunner
from askvit.attacks.state import get_shard_size
from askvit.attacks.suites.definition import get_verdict_definition
from askvit.classifiers.counting import QueryCounter
from askvit.classifiers.function import find_function
from askvit.classifiers.module import ModuleClassifier
from askvit.classifiers.wrapping import wrap_classifier
from askvit.data.dataset import ImageSet
from askvit.data.examples import ExampleSet
from askvit.data.sources.corruption_sets import CorruptionSet
from askvit.data.splits import load_evaluation_split, resolve_data_path
from askvit.errors import InputError, format_option, require_choice
from askvit.evaluation.inputs import describe_inputs
from askvit.leakage.copies import NEIGHBOR_COUNT, find_copies
from askvit.models.loading import ModelSource
from askvit.models.metadata import Model
from askvit.models.weights import hash_weights
from askvit.options import AttackOptions, ModelOptions
from askvit.pipeline.class_mapping import map_labels, select_shared_classes
from askvit.pipeline.model_loading import is_untrained, open_model
from askvit.pipeline.preprocessing import describe_preprocessing, format_shape
from askvit.pipeline.selection import ImageSelector
from askvit.pipeline.setup import (
    MAX_INFERENCE_CACHE_BYTES,
    drop_unreadable_images,
    load_sample,
    match_classes,
    open_classifier,
    prepare_model,
)
from askvit.runtime.pixels import hash_dataset
from askvit.runtime.precision import should_use_bf16
from askvit.runtime.preprocess_config import PreprocessConfig, Shape
from askvit.runtime.rng import make_generator
from askvit.storage.serialization import ProgressCallback
from askvit.threat_models.base import ThreatModel
from askvit.threat_models.registry import make_threat_models


@dataclass(frozen=True)
class EvalShard:
    """The images of one shard, or a subset of them, on the model's device."""

    stream_index: int  # selects the shard's random stream
    indices: Tensor  # (N,) on the CPU, into the images of the evaluation
    images: Tensor  # (N, C, H, W)
    labels: Tensor  # (N,)
    targets: Tensor | None  # (N,) the target classes of a targeted attack

    def select(self, mask: Tensor) -> EvalShard:
        targets = None if self.targets is None else self.targets[mask]
        return EvalShard(self.stream_index, self.indices[mask.cpu()], self.images[mask], self.labels[mask], targets)


@dataclass(frozen=True)
class EvaluationContext:
    model: Model
    classifier: ModuleClassifier
    data: ImageSet  # with the model's class indices
    preprocessing: PreprocessConfig
    options: AttackOptions
    digests: list[bytes]  # of each image
    notes: list[str]
    warnings: list[str]  # about the choice of images; a result that has one is not reliable
    copy_groups: Tensor  # for each image, the index of the first image that it is a copy of, or else its own index
    sample: Tensor  # (N, C, H, W) the images on which the model is probed
    model_hash: str
    data_path: str | None
    inputs: dict[str, Any]  # see `describe_inputs`
    # Caches, which `select_images` shares: by whether the model is traced, and as in `AttackRunner`.
    inspections: dict[bool, Inspection] = field(default_factory=dict)
    search_models: dict[tuple[int, bool], ModuleClassifier] = field(default_factory=dict)
    corruption_set: CorruptionSet | None = None  # if `data` stands in for the clean images of a published set

    @property
    def digest(self) -> str:
        """The hash of all the images and labels."""
        return hash_dataset(self.digests, self.data.labels)

    @property
    def shard_size(self) -> int:
        return get_shard_size(self.preprocessing.shape, self.classifier.device)

    def select_images(self, indices: Tensor) -> EvaluationContext:
        """Return the context of the images at `indices`."""
        digests = [self.digests[index] for index in indices.tolist()]
        return replace(self, data=self.data[indices], digests=digests, copy_groups=self.copy_groups[indices])

    def make_threat_models(self, default: ThreatModel | None = None) -> list[ThreatModel]:
        """Return the threat models of `options`. `default`, or else the model's own, supplies what they omit."""
        options = self.options
        default = default or self.model.metadata.threat
        shape = self.preprocessing.shape
        return make_threat_models(options.eps, options.norm, default, threat=options.threat, shape=shape)

    def load_shard(self, indices: Tensor, stream_index: int) -> EvalShard:
        device = self.classifier.device
        data = self.data[indices]
        targets = None if self._targets is None else self._targets[indices].to(device)
        images = self.classifier.to_device(data.read(self.preprocessing))
        return EvalShard(stream_index, indices, images, data.labels.to(device), targets)

    def make_runner(self, threat: ThreatModel, surrogate: ModuleClassifier | None) -> AttackRunner:
        bf16 = should_use_bf16(self.options.precision, self.classifier.device)
        seed = self.options.seed
        return AttackRunner(
            self.classifier, threat, seed, bf16, surrogate, self.sample, search_models=self.search_models
        )

    def inspect_model(self, threat: ThreatModel, is_attacked: bool) -> Inspection:
        """Return the inspection. The model is traced if it `is_attacked` directly, by a search with gradients."""
        is_traced = is_attacked and get_verdict_definition(threat).uses_gradients
        if is_traced not in self.inspections:
            self.inspections[is_traced] = inspect_model(self.classifier, self.sample, is_traced)
        return self.inspections[is_traced]

    @contextmanager
    def load_surrogate(self, source: ModelSource | None) -> Iterator[ModuleClassifier | None]:
        """Yield `source` with the input shape and the class indices of the scored model, or None if it is None."""
        if source is None:
            yield None
            return
        surrogate = open_model(source, ModelOptions(device=str(self.classifier.device)))
        class_names = self.data.class_names
        surrogate_names = surrogate.metadata.class_names
        class_indices = None
        if class_names and surrogate_names and class_names != surrogate_names:
            all_classes = replace(self.data, title=self.model.metadata.name, labels=torch.arange(len(class_names)))
            class_indices = map_labels(all_classes, surrogate_names, len(surrogate_names)).labels.tolist()
        input_shape = (surrogate.metadata.preprocessing or self.preprocessing).shape
        wrapper = ResizeWrapper(surrogate, input_shape, class_indices)
        with wrap_classifier(wrapper, self.sample, self.options.batch_size, self.options.seed) as classifier:
            # A function that returns unnamed labels is known to have the data's classes, and may have more.
            may_have_more_classes = self.classifier.returns_labels and not self.model.metadata.class_names
            extra_class_count = classifier.num_classes - self.classifier.num_classes
            if extra_class_count < 0 or (extra_class_count and not may_have_more_classes):
                raise InputError(
                    f"{surrogate.metadata.name} and {self.model.metadata.name} must have the same classes, but have "
                    f"{classifier.num_classes} and {self.classifier.num_classes}."
                )
            yield classifier.adapt_to_outputs(self.sample, self.options.eot_samples)

    @cached_property
    def _targets(self) -> Tensor | None:
        target = self.options.target
        labels = self.data.labels
        num_classes = self.classifier.num_classes
        if target is None:
            return None
        if target == "random":
            shifts = torch.randint(1, num_classes, labels.shape, generator=make_generator(self.options.seed))
            return (labels + shifts) % num_classes
        class_indices = {str(index): index for index in range(num_classes)}
        class_indices |= {name: index for index, name in enumerate(self.data.class_names or ())}
        require_choice("target class", str(target), class_indices)
        return torch.full_like(labels, class_indices[str(target)])


class ResizeWrapper(nn.Module):
    """A model behind a differentiable resize, for images whose threat model applies at another shape."""

    def __init__(self, model: Model, shape: Shape, class_indices: list[int] | None = None) -> None:
        super().__init__()
        self.model = model
        self.shape = shape
        self.class_indices = class_indices

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.shape[1:]:
            images = F.interpolate(images, self.shape[1:], mode="bilinear", antialias=True).clamp(0, 1)
        logits: Tensor = self.model(PreprocessConfig(self.shape)(images))
        if self.class_indices is None:
            return logits
        return logits[:, self.class_indices]


def _set_query_counter(model: Model, query_counter: QueryCounter) -> None:
    if function := find_function(model):
        function.query_counter = query_counter
    elif query_counter.max_queries is not None:
        raise InputError(
            f"{format_option('max_queries')} limits the calls of a function, and {model.metadata.name} is a module. "
            "Remove it, or set an attack's own budget, as in square:queries=1000."
        )


@contextmanager
def open_evaluation_context(
    source: ModelSource,
    data: Any,
    options: AttackOptions,
    progress: ProgressCallback,
    examples: ExampleSet | None = None,
    query_counter: QueryCounter | None = None,
    choose_limit: Callable[[ImageSet, PreprocessConfig], int | None] | None = None,
    corruption_set: CorruptionSet | None = None,
) -> Iterator[EvaluationContext]:
    """Load the model, and select the images to score: those of `examples`, of `data`, or of the model's run.

    `choose_limit` gives `options.limit` before the images are read, unless that or `options.first` is set.
    `corruption_set` is the published set at `data`, if that is one.
    `query_counter` counts and limits the queries of a function, from the first probe on.
    """
    model = open_model(source, options)
    _set_query_counter(model, query_counter or QueryCounter())
    metadata = model.metadata
    if data is None and metadata.data is None:
        raise InputError(f"{format_option('data')} is required: {metadata.name} does not record a data set.")
    if data is None:
        data = metadata.data
        is_run_data = True
    else:
        is_run_data = bool(metadata.data) and resolve_data_path(data) == metadata.data
    data_options = options.get_data_options()
    run_data_options = None
    if is_run_data:
        data_options = metadata.data_options | data_options
        run_data_options = data_options
    if corruption_set:
        split = corruption_set.images
    else:
        split = examples.clean if examples else load_evaluation_split(data, options.split, data_options)
    split = select_shared_classes(drop_unreadable_images(split, options), metadata.class_names)

    model, preprocessing = prepare_model(source, split, options, loaded_model=model)
    if choose_limit and not (options.limit or options.first):
        options = replace(options, limit=choose_limit(split, preprocessing))
    notes = []
    if is_untrained(source, options):
        notes.append(f"The model is untrained: without {format_option('weights')}, its weights are random.")
    selector = ImageSelector(
        model.metadata, preprocessing, options, MAX_INFERENCE_CACHE_BYTES, progress, run_data_options
    )
    selection = selector.select_images(split)
    scan = selection.scan
    module: nn.Module = model
    if examples and examples.preprocessing.shape != preprocessing.shape:
        notes.append(
            f"The examples are {format_shape(examples.preprocessing)} and were resized to "
            f"{format_shape(preprocessing)}, which weakens them."
        )
        module = ResizeWrapper(model, preprocessing.shape)
        preprocessing = examples.preprocessing
        scan = replace(scan.data, source=split.source).scan(preprocessing, MAX_INFERENCE_CACHE_BYTES, progress)

    with open_classifier(
        module, scan.data, preprocessing, options.batch_size, options.seed, options.eot_samples
    ) as classifier:
        classifier, images = match_classes(classifier, model.metadata, scan.data, split, options.restrict_classes)
        notes += [*selection.notes, *images.notes]
        notes.append(describe_preprocessing(model.metadata, preprocessing, scan, split.needs_photo_preprocessing))
        # Grouping discards nothing here and only widens intervals, so it allows as many copies as it can find.
        copy_groups = find_copies(scan.digests, scan.descriptors, images.labels, NEIGHBOR_COUNT).groups
        yield EvaluationContext(
            model=model,
            classifier=classifier,
            data=images,
            preprocessing=preprocessing,
            options=options,
            digests=scan.digests,
            notes=notes,
            warnings=selection.warnings,
            copy_groups=copy_groups,
            sample=load_sample(classifier, images, preprocessing),
            model_hash=hash_weights(model),
            data_path=resolve_data_path(data),
            inputs=describe_inputs(source, model, None if examples else data, options),
            corruption_set=corruption_set,
        )
