"""Adapts a function that returns scores or labels to an `nn.Module` that returns logits."""

import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from askvit.classifiers.counting import QueryCounter
from askvit.classifiers.function_outputs import Label, convert_output
from askvit.classifiers.journal import QueryJournal
from askvit.errors import InputError, format_option
from askvit.runtime.rng import make_generator

UNKNOWN_CLASS = -1
LABEL_PROBE_COUNT = 16


class FunctionModule(nn.Module):
    """Calls `function` on float images (N, C, H, W) in [0, 1], and counts every image as one query.

    A label becomes a one-hot row. A label outside the classes becomes a row of NaN, which matches no class.

    Attributes:
        query_counter: Counts and limits the queries.
        journal: If it is set, it stores the count of the queries, and stores and replays a black box's answers.
        is_black_box: Whether the output has no gradient, as `wrap_classifier` measures it.
        returns_labels: Whether `function` returns labels and not scores. None before the first call.
        returns_names: Whether it has returned a string.
        returns_single_score: Whether it returns one score for each image, and not one for each class.
        unknown_labels: The labels that it has returned and that are not among the classes.
    """

    device_marker: Tensor  # an empty buffer, which `to` moves to the device on which `function` gets its images

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function
        self.query_counter = QueryCounter()
        self.journal: QueryJournal | None = None
        self.is_black_box = False
        self.returns_labels: bool | None = None
        self.returns_names = False
        self.returns_single_score = False
        self.set_classes(0)
        self.register_buffer("device_marker", torch.empty(0), persistent=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Return this module: a function may hold connections and locks, and a copy's queries must count too."""
        return self

    def set_classes(self, num_classes: int, class_names: Sequence[str] | None = None) -> None:
        """Set the classes that labels refer to. Names match in any letter case, unless that distinguishes two."""
        self.num_classes = num_classes
        self.class_names = tuple(class_names or ())
        self.unknown_labels: set[Label] = set()
        names = [unicodedata.normalize("NFC", name) for name in self.class_names or map(str, range(num_classes))]
        self._class_indices = {name.casefold(): index for index, name in enumerate(names)}
        self._class_indices |= {name: index for index, name in enumerate(names)}

    def forward(self, images: Tensor) -> Tensor:
        if not len(images):
            return images.new_empty(0, max(self.num_classes, 2))
        if self.journal and self.is_black_box:
            answers = self.journal.get_answers(images, self._compute_answers)
        else:
            answers = self._compute_answers(images)
        answers = answers.to(images.device, images.dtype)
        if not self.returns_labels:
            return answers
        logits = (answers == torch.arange(self.num_classes, device=images.device)).to(images.dtype)
        return logits.masked_fill(answers == UNKNOWN_CLASS, torch.nan)

    def query(self, images: Tensor) -> Tensor | list[Label]:
        """Call the function once, and return its scores (N, K) or its labels.

        Raises:
            InputError: If its output is invalid, or changes between scores and labels.
            QueryLimitError: If `query_counter` does not allow that many queries.
        """
        self.query_counter.add_queries(len(images))
        if self.journal:
            self.journal.write_query_count(self.query_counter.count)
        output = convert_output(self.function(images.contiguous()), len(images))
        if isinstance(output, Tensor) and self.returns_labels is not False and _are_float_labels(output):
            output = output[:, 0].long().tolist()
        is_labels = isinstance(output, list)
        if self.returns_labels not in (None, is_labels):
            raise InputError(
                "The function returns labels in some calls and scores in others. Return either integers or strings, "
                "or float scores of shape (images, classes)."
            )
        self.returns_labels = is_labels
        self.returns_single_score = isinstance(output, Tensor) and output.shape[1] == 1
        return output

    def _compute_answers(self, images: Tensor) -> Tensor:
        """Return the scores (N, K), or the class indices (N, 1)."""
        output = self.query(images)
        if isinstance(output, Tensor):
            return output
        if not self.num_classes:
            raise InputError(f"The function returns labels, so it requires {format_option('classes')}.")
        return torch.tensor([[self._get_class_index(label)] for label in output])

    def _get_class_index(self, label: Label) -> int:
        if isinstance(label, str):
            self.returns_names = True
            name = unicodedata.normalize("NFC", label.strip())
            index = self._class_indices.get(name, self._class_indices.get(name.casefold(), UNKNOWN_CLASS))
        else:
            index = label
        if 0 <= index < self.num_classes:
            return index
        self.unknown_labels.add(label)
        return UNKNOWN_CLASS


def find_function(module: nn.Module) -> FunctionModule | None:
    """Return the `FunctionModule` that `module` is or wraps, or None if it is an ordinary module."""
    return next((layer for layer in module.modules() if isinstance(layer, FunctionModule)), None)


def is_black_box(module: nn.Module) -> bool:
    """Return whether `module` wraps a function without gradients, which attacks can only query."""
    function = find_function(module)
    return function is not None and function.is_black_box


def get_query_counter(module: nn.Module) -> QueryCounter:
    """Return the counter of the function in `module`, or one without a limit for an ordinary module."""
    function = find_function(module)
    return function.query_counter if function else QueryCounter()


def make_label_probes(sample: Tensor) -> Tensor:
    """Return noisy mixtures of the images in `sample` (N, C, H, W). Their labels tell two accurate models apart."""
    generator = make_generator(0)
    first_images, second_images = sample.cpu()[torch.randint(len(sample), (2, LABEL_PROBE_COUNT), generator=generator)]
    noise = torch.rand(first_images.shape, generator=generator)
    return ((first_images + second_images + noise) / 3).to(sample)


def _are_float_labels(values: Tensor) -> bool:
    """Return whether `values` (N, K) are one whole number for each image, as some libraries return labels."""
    return values.shape[1] == 1 and bool((values.frac() == 0).all())
