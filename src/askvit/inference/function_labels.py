"""Predictions of a function that returns labels. They need no list of its classes."""

import torch
from torch import Tensor

from askvit.classifiers.batching import get_default_batch_size
from askvit.classifiers.function import find_function
from askvit.data.dataset import ImageSet
from askvit.models.metadata import Model
from askvit.runtime.pixel_conversion import to_float
from askvit.runtime.preprocess_config import PreprocessConfig


@torch.no_grad()
def query_class_names(
    model: Model, images: ImageSet, preprocessing: PreprocessConfig, batch_size: int | None
) -> list[str] | None:
    """Return the class that `model` gives each of `images`, or None unless it is a function that returns labels."""
    function = find_function(model)
    if function is None:
        return None
    device = function.device_marker.device
    batch_size = batch_size or get_default_batch_size(device, 0, torch.Size(preprocessing.shape).numel())
    names_by_index: dict[object, str] = dict(enumerate(model.metadata.class_names or ()))
    class_names = []
    for chunk in (images[:1], *images[1:].iterate_chunks(batch_size)):  # one image shows what the function returns
        labels = function.query(model.normalise(to_float(chunk.read(preprocessing)).to(device)))
        if isinstance(labels, Tensor):
            return None
        class_names += [names_by_index.get(label, str(label)) for label in labels]
    return class_names
