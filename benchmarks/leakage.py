"""Measures leakage detection: recall on re-encoded and resized training images, and matches among other images.

    python benchmarks/leakage.py DATA [--image-size 224] [--test] [--picture matches.png]

The other images are a fifth of the training split, which is how the thresholds were chosen. With --test they are the
test split. --picture draws those that were matched, each above its nearest training image.
"""

import argparse
import time
from io import BytesIO

import torch
from PIL import Image
from torchvision.utils import make_grid

from askvit.data.decoding import decode_image
from askvit.data.splits import HELD_OUT_DIVISOR, load_training_split
from askvit.leakage import TrainingImageIndex, compute_descriptors, find_copies
from askvit.runtime.pixel_conversion import to_pil
from askvit.runtime.pixels import hash_images
from askvit.runtime.preprocess_config import PreprocessConfig

COPY_COUNT = 5000
# The divisor of the size, and the file format.
EDITS = {"JPEG 75": (1, "JPEG"), "halved": (2, "PNG"), "halved, JPEG 75": (2, "JPEG")}


def make_copy(image, size_divisor, file_format):
    """Return `image` (C, H, W) as a batch of one, after it was resized and saved."""
    original = to_pil(image)
    size = (original.width // size_divisor, original.height // size_divisor)
    file = BytesIO()
    original.resize(size, Image.Resampling.BICUBIC).save(file, file_format, quality=75)
    return decode_image(file, "copy")


def measure_recall(index, images, preprocessing):
    for name, edit in EDITS.items():
        originals = (image for batch in images.source.read(images.rows.tolist()) for image in batch)
        copies = torch.cat([preprocessing.preprocess_photo(make_copy(image, *edit)) for image in originals])
        is_match = index.match_images(hash_images(copies), compute_descriptors(copies).spectra)
        print(f"{name}: {int(is_match.sum()):,} of {len(is_match):,} recognized ({is_match.float().mean():.2%})")


def draw_matches(matched_scan, training_scan, preprocessing, path):
    distances = torch.cdist(matched_scan.descriptors.spectra.double(), training_scan.descriptors.spectra.double())
    nearest_images = training_scan.data[distances.argmin(1)].read(preprocessing)
    pairs = torch.cat([matched_scan.data.read(preprocessing), nearest_images], dim=2)
    to_pil(make_grid(pairs, nrow=16, padding=4)).save(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--test", action="store_true")
    parser.add_argument("--picture")
    options = parser.parse_args()

    training_images, load_test_images = load_training_split(options.data)
    if options.test:
        other_images = load_test_images()
    else:
        training_images, other_images = training_images.split_stratified(len(training_images) // HELD_OUT_DIVISOR, 0)
    channel_count, height, width = max(training_images.sample_shapes())
    preprocessing = PreprocessConfig((channel_count, options.image_size or height, options.image_size or width))
    training_scan = training_images.scan(preprocessing, 2**32)
    other_scan = other_images.scan(preprocessing, 2**32)

    start_time = time.process_time()
    analysis = find_copies(training_scan.digests, training_scan.descriptors, training_images.labels)
    index = TrainingImageIndex().add_images(training_scan.digests, training_scan.descriptors.spectra, analysis.radii)
    copy_count = len(training_images) - len(analysis.groups.unique())
    print(f"{len(training_images):,} images indexed in {time.process_time() - start_time:.1f} CPU s")
    print(f"{copy_count:,} of them are copies of another")

    start_time = time.process_time()
    is_match = index.match_images(other_scan.digests, other_scan.descriptors.spectra)
    cpu_seconds = time.process_time() - start_time
    print(f"{int(is_match.sum()):,} of {len(is_match):,} other images matched in {cpu_seconds:.1f} CPU s")
    if options.picture and is_match.any():
        draw_matches(other_scan.select(is_match.nonzero()[:, 0]), training_scan, preprocessing, options.picture)
    measure_recall(index, training_images[training_images.sample_stratified(COPY_COUNT, 0)], preprocessing)


if __name__ == "__main__":
    main()
