"""Packs a finished run into the file of a bundled model.

    python tools/bundle_model.py RUN ask_vit_nano.cifar10

To stay under 3 MB, weight matrices are rounded to int8 with one scale for each output channel, and the other weights
to float16. The index of training images omits its exact hashes, since an identical image has the same code.
"""

import argparse
import json
from dataclasses import replace

import torch

import askvit
from askvit.models import bundled, runs
from askvit.models.weights import copy_state, write_state

MAX_LEVEL = 127
MIN_QUANTIZED_SIZE = 1024  # values


def quantize_state(state):
    tensors = {}
    for key, value in state.items():
        if value.ndim > 1 and value.numel() >= MIN_QUANTIZED_SIZE:
            max_magnitudes = value.abs().amax(tuple(range(1, value.ndim)), keepdim=True)
            scale = (max_magnitudes / MAX_LEVEL).clamp_min(torch.finfo().tiny)
            tensors[bundled.SCALE_PREFIX + key] = scale
            value = (value / scale).round().to(torch.int8)
        elif value.is_floating_point():
            value = value.half()
        tensors[bundled.WEIGHT_PREFIX + key] = value
    return tensors


def compress_index(index):
    if len(index.codes) < len(index.digests) or index.steps.max() > torch.iinfo(torch.int16).max:
        raise ValueError("Some training images have no code, or a quantization step beyond int16.")
    tensors = replace(index, digests=frozenset(), held_out_digests=frozenset(), steps=index.steps.short()).to_tensors()
    return {bundled.INDEX_PREFIX + key: value for key, value in tensors.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("name", choices=bundled.BUNDLED_NAMES)
    arguments = parser.parse_args()

    model = askvit.load(arguments.run)
    metadata = replace(model.metadata, data=None, data_options={})
    header = {"finished": not metadata.warnings, "model": runs.serialize_metadata(metadata)}
    tensors = quantize_state(copy_state(model.network)) | compress_index(metadata.training_image_hashes)
    path = bundled.get_bundle_path(arguments.name)
    write_state(path, tensors, {runs.HEADER_KEY: json.dumps(header)})


if __name__ == "__main__":
    main()
