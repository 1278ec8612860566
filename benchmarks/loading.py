"""Compares askvit's data loading with torchvision's ImageFolder and DataLoader.

    python benchmarks/loading.py CLASS_DIRECTORIES            # three shuffled epochs of float batches
    python benchmarks/loading.py CLASS_DIRECTORIES --growth   # time and memory for a tenth of the images and for all
    python benchmarks/loading.py IMAGENET_CLASS_DIRECTORIES --large-photos 1000

--large-photos enlarges up to 100 of the images to 12-megapixel JPEG files, and hard-links them up to that count. It
measures the peak memory of `askvit evaluate`, the loading time, and what reduced decoding does to a ResNet-18's output.

Every time includes listing the files. askvit's also includes its scan, which checks, hashes and describes every image.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import askvit
from askvit.classifiers.module import ModuleClassifier
from askvit.data.splits import load_evaluation_split
from askvit.pipeline.class_mapping import map_labels
from askvit.pipeline.setup import MAX_INFERENCE_CACHE_BYTES
from askvit.runtime.distributed import DistributedContext
from askvit.runtime.pixel_conversion import to_float
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.training.batches import iterate_batches
from askvit.training.preparation import MAX_CACHE_BYTES

EPOCH_COUNT = 3
BATCH_SIZE = 128
WORKER_COUNT = min(len(os.sched_getaffinity(0)), 8)

MODEL_NAME = "timm:resnet18.a1_in1k"
PHOTO_SIZE = (4000, 3000)
DISTINCT_PHOTO_COUNT = 100
SENSOR_NOISE_STD = 4  # brings a file to the size of a camera's, on which the decoding time depends


def run_askvit_epochs(root, max_cache_bytes=MAX_CACHE_BYTES, stride=1):
    data = load_evaluation_split(root, "all")[::stride]
    preprocessing = PreprocessConfig(max(data.sample_shapes()))
    classifier = ModuleClassifier(torch.nn.Identity(), torch.device("cpu"))
    stream = iterate_batches(
        [data.scan(preprocessing, max_cache_bytes).data],
        preprocessing,
        classifier,
        DistributedContext(),
        BATCH_SIZE,
        0,
        0,
    )
    return sum(len(batch.images) for batch in islice(stream, EPOCH_COUNT * (len(data) // BATCH_SIZE)))


def run_dataloader_epochs(root, worker_count):
    """Its workers fork, as askvit's do. Under Python's default, each would first spend seconds on importing torch."""
    data = datasets.ImageFolder(root, transforms.ToTensor())
    options = {}
    if worker_count:
        options = {"num_workers": worker_count, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(data, BATCH_SIZE, shuffle=True, drop_last=True, **options)
    return sum(len(images) for _ in range(EPOCH_COUNT) for images, _ in loader)


def load_with_askvit(root, preprocessing):
    data = load_evaluation_split(root).scan(preprocessing, MAX_INFERENCE_CACHE_BYTES).data
    return sum(len(to_float(chunk.read(preprocessing))) for chunk in data.iterate_chunks(BATCH_SIZE))


def load_with_dataloader(root, preprocessing):
    resize = transforms.Resize(
        min(preprocessing.get_min_source_size()), transforms.InterpolationMode(preprocessing.interpolation)
    )
    transform = transforms.Compose([resize, transforms.CenterCrop(preprocessing.shape[1:]), transforms.ToTensor()])
    data = datasets.ImageFolder(root, transform)
    loader = DataLoader(data, batch_size=10, num_workers=WORKER_COUNT, multiprocessing_context="fork")
    return sum(len(images) for images, _ in loader)


def measure_time(name, function, *arguments):
    start_time = time.perf_counter()
    start_cpu_seconds = sum(os.times()[:4])
    image_count = function(*arguments)
    seconds = time.perf_counter() - start_time
    cpu_seconds = sum(os.times()[:4]) - start_cpu_seconds
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{name}: {image_count:,} images in {seconds:.1f} s ({cpu_seconds:.1f} CPU s); "
        f"this process's peak so far {peak_mib:,.0f} MiB",
        flush=True,
    )
    return seconds


def measure_speedup(root):
    """Return the speedup over the faster DataLoader."""
    dataloader_seconds = min(
        measure_time(f"DataLoader, {worker_count} workers", run_dataloader_epochs, root, worker_count)
        for worker_count in (0, WORKER_COUNT)
    )
    speedup = dataloader_seconds / measure_time("askvit", run_askvit_epochs, root)
    print(f"{speedup:.2f}x the faster DataLoader")
    return speedup


def write_large_photos(source_root, output_directory, photo_count):
    """Write `photo_count` files to output_directory/all, and the distinct ones to output_directory/distinct."""
    source = load_evaluation_split(source_root)
    source_paths = source[source.sample_stratified(min(DISTINCT_PHOTO_COUNT, photo_count), 0)].get_names()
    noise = np.random.default_rng(0).normal(0, SENSOR_NOISE_STD, (*PHOTO_SIZE[::-1], 1)).round().astype(np.int16)
    for index, source_path in enumerate(map(Path, source_paths)):
        photo_path = output_directory / "distinct" / source_path.parent.name / f"{index}.jpg"
        link_directory = output_directory / "all" / source_path.parent.name
        photo_path.parent.mkdir(parents=True, exist_ok=True)
        link_directory.mkdir(parents=True, exist_ok=True)
        pixels = np.asarray(ImageOps.fit(Image.open(source_path).convert("RGB"), PHOTO_SIZE))
        Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(photo_path, quality=90)
        for link_index in range(index, photo_count, len(source_paths)):
            (link_directory / f"{link_index}.jpg").hardlink_to(photo_path)
    file_sizes = [path.stat().st_size for path in output_directory.glob("distinct/*/*")]
    print(f"{len(file_sizes)} distinct files of {np.mean(file_sizes) / 1e6:.1f} MB on average", flush=True)


def measure_evaluation_memory(root, output_directory):
    """Sample the proportional set size of the command and its workers, which counts shared pages once."""
    options = ["--data", root, "--eps", "0", "--out", output_directory]
    process = subprocess.Popen(
        [sys.executable, "-m", "askvit", "evaluate", MODEL_NAME, *options], stdout=subprocess.DEVNULL
    )
    peak_kib = 0
    while process.poll() is None:
        try:
            child_ids = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            summaries = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in (process.pid, *child_ids)]
        except FileNotFoundError, ProcessLookupError:  # a process ended between the two reads
            continue
        peak_kib = max(peak_kib, sum(int(summary.partition("\nPss:")[2].split()[0]) for summary in summaries))
        time.sleep(0.2)
    if process.returncode:
        sys.exit("askvit evaluate failed")
    max_rss_kib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(
        f"evaluate: peak {peak_kib / 1024:,.0f} MiB in all processes; largest RSS {max_rss_kib / 1024:,.0f} MiB",
        flush=True,
    )


@torch.no_grad()
def compare_decodings(root, model):
    data = map_labels(load_evaluation_split(root), model.metadata.class_names, 1000)
    reduced_images = data.read(model.metadata.preprocessing)
    full_images = data.read(replace(model.metadata.preprocessing, allow_draft=False))
    print(f"mean pixel difference: {(reduced_images.float() - full_images).abs().mean():.2f} gray levels")
    reduced_predictions = torch.cat([model(to_float(batch)).argmax(1) for batch in reduced_images.split(10)])
    full_predictions = torch.cat([model(to_float(batch)).argmax(1) for batch in full_images.split(10)])
    print(
        f"of {len(data)} photos: {(reduced_predictions == data.labels).sum()} correct with reduced decoding, "
        f"{(full_predictions == data.labels).sum()} with full; {(reduced_predictions == full_predictions).sum()} agree"
    )


def benchmark_large_photos(source_root, photo_count):
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_large_photos(source_root, directory, photo_count)
        measure_evaluation_memory(directory / "all", directory / "result")
        model = askvit.load(MODEL_NAME, device="cpu")
        compare_decodings(directory / "distinct", model)
        askvit_seconds = measure_time("askvit", load_with_askvit, directory / "all", model.metadata.preprocessing)
        dataloader_seconds = measure_time(
            "DataLoader", load_with_dataloader, directory / "all", model.metadata.preprocessing
        )
        print(f"{dataloader_seconds / askvit_seconds:.2f}x the DataLoader")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root")
    parser.add_argument("--growth", action="store_true")
    parser.add_argument("--large-photos", type=int, metavar="COUNT")
    parser.add_argument("--one", nargs=2, type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()

    if options.one:
        max_cache_bytes, stride = options.one
        mode = "decoded once" if max_cache_bytes else "streamed"
        measure_time(f"{mode}, 1 in {stride}", run_askvit_epochs, options.root, max_cache_bytes, stride)
    elif options.growth:
        for max_cache_bytes in (MAX_CACHE_BYTES, 0):
            for stride in (10, 1):
                arguments = [options.root, "--one", str(max_cache_bytes), str(stride)]
                subprocess.run([sys.executable, __file__, *arguments], check=True)
    elif options.large_photos:
        benchmark_large_photos(options.root, options.large_photos)
    else:
        measure_speedup(options.root)


if __name__ == "__main__":
    main()
