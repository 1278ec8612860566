"""Compares the generated corruptions with imagecorruptions-imaug at 224 px: pixels, moments and speed.

    python benchmarks/corruptions.py PHOTOS [--images 16] [--threads 1]

Both get the same uint8 images, resized to 256 and cropped to 224, and return uint8 images, at all five severities.
Deterministic corruptions are compared per pixel. Random ones are compared by three moments of their change to the
image, each with its standard error over the images. All values are in 8-bit levels.
"""

import argparse
import time

import imagecorruptions
import numpy as np
import torch

from askvit.data.splits import load_evaluation_split
from askvit.runtime.pixel_conversion import to_float, to_uint8
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.threat_models.corruptions.catalog import CORRUPTIONS, MAX_SEVERITY
from askvit.threat_models.corruptions.context import RenderContext, truncate_to_8_bits
from askvit.threat_models.corruptions.digital import apply_elastic_transform
from askvit.threat_models.corruptions.rendering import corrupt_images

PREPROCESSING = PreprocessConfig((3, 224, 224), crop_pct=0.875, interpolation="bilinear")
DETERMINISTIC_NAMES = ("defocus_blur", "zoom_blur", "brightness", "contrast", "pixelate", "jpeg_compression")
DIFFERENCES = {
    "frost": "the peer crops photographs",
    "elastic_transform": "the moments are for the peer's constants, which are not the published ones",
}
PEER_ELASTIC_AMPLITUDES = (0.0625, 0.08125, 0.10625, 0.125, 0.15)  # as fractions of the side; it has no affine map
PEER_ELASTIC_SIGMA = 0.01
MOMENT_NAMES = ("mean", "RMS", "RMS gradient")


def run_askvit(images, name, severity):
    return to_uint8(corrupt_images(to_float(images), name, severity, range(len(images))))


def run_peer(images, name, severity):
    arrays = images.permute(0, 2, 3, 1).contiguous().numpy()
    outputs = [imagecorruptions.corrupt(array, severity, name) for array in arrays]
    return torch.from_numpy(np.stack(outputs)).permute(0, 3, 1, 2)


def run_elastic_with_peer_constants(images):
    context = RenderContext(range(len(images)), 1, images.device)
    outputs = [
        apply_elastic_transform(to_float(images), context, amplitude, PEER_ELASTIC_SIGMA, max_shift=0)
        for amplitude in PEER_ELASTIC_AMPLITUDES
    ]
    return to_uint8(truncate_to_8_bits(torch.stack(outputs)))


def measure_corruption(run, images, name):
    """Return the outputs (severities, N, C, H, W), the wall seconds and the CPU seconds, after a warm-up."""
    severities = range(1, MAX_SEVERITY + 1)
    for severity in severities:
        run(images[:1], name, severity)
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    outputs = [run(images, name, severity) for severity in severities]
    return torch.stack(outputs), time.perf_counter() - start_time, time.process_time() - start_cpu_time


def compute_moments(outputs, images):
    """Return (severities, N, 3), the values of `MOMENT_NAMES`."""
    changes = outputs.float() - images
    dimensions = (2, 3, 4)
    squared_gradients = changes.diff(dim=3).square().mean(dimensions) + changes.diff(dim=4).square().mean(dimensions)
    moments = [changes.mean(dimensions), changes.square().mean(dimensions).sqrt(), squared_gradients.sqrt()]
    return torch.stack(moments, dim=2)


def describe_agreement(name, outputs, peer_outputs, images):
    if name in DETERMINISTIC_NAMES:
        errors = (outputs.short() - peer_outputs).abs()
        return (
            f"{(errors == 0).float().mean():.2%} of values equal, {(errors <= 1).float().mean():.4%} within 1 level, "
            f"at most {int(errors.max())}"
        )
    moments = compute_moments(outputs, images).flatten(0, 1)
    peer_moments = compute_moments(peer_outputs, images).flatten(0, 1)
    standard_errors = (moments - peer_moments).std(0) / len(moments) ** 0.5
    columns = zip(MOMENT_NAMES, moments.mean(0), peer_moments.mean(0), standard_errors, strict=True)
    return ", ".join(f"{moment} {value:.2f} / {peer:.2f} (± {error:.2f})" for moment, value, peer, error in columns)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos")
    parser.add_argument("--images", type=int, default=16)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    np.random.seed(0)
    images = load_evaluation_split(arguments.photos)[: arguments.images].read(PREPROCESSING)

    print("Each pair is askvit / imagecorruptions-imaug.")
    total_seconds = np.zeros((2, 2))
    for name in CORRUPTIONS:
        outputs, *seconds = measure_corruption(run_askvit, images, name)
        peer_outputs, *peer_seconds = measure_corruption(run_peer, images, name)
        total_seconds += [seconds, peer_seconds]
        if name == "elastic_transform":
            outputs = run_elastic_with_peer_constants(images)
        milliseconds = 1000 * np.array([seconds[1], peer_seconds[1]]) / (MAX_SEVERITY * len(images))
        difference = f"; {DIFFERENCES[name]}" if name in DIFFERENCES else ""
        print(
            f"{name}: {milliseconds[0]:.2f} / {milliseconds[1]:.2f} CPU ms for an image; "
            f"{describe_agreement(name, outputs, peer_outputs, images)}{difference}",
            flush=True,
        )
    for clock, (seconds, peer_seconds) in zip(("wall", "CPU"), total_seconds.T, strict=True):
        print(f"All 15 corruptions: {seconds:.1f} / {peer_seconds:.1f} {clock} seconds, {peer_seconds / seconds:.1f}x")


if __name__ == "__main__":
    main()
