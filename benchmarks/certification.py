"""Measures `askvit certify`: its rate of false certificates, and its cost against the standard procedure.

python benchmarks/certification.py soundness
python benchmarks/certification.py simulate CERTIFICATE_DIRECTORY
python benchmarks/certification.py speed RUN --data CIFAR
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import askvit
from askvit.certification.procedures import certify_labels
from askvit.certification.statistics import plan_analyses

STANDARD_SAMPLES = 100_000
STANDARD_SELECTION_SAMPLES = 100
SIMULATED_IMAGE_COUNT = 20_000
KERNEL_WIDTH = 0.3  # in units of sigma
ART_BATCH_SIZES = (32, 128, 512)


def measure_soundness(alpha=0.1, seed_count=20, image_count=100, sigma=0.1):
    """Print how often a certified radius exceeds the distance to the boundary of a linear model."""
    radii = np.linspace(0, 3 * sigma, 100).tolist()  # so dense that sampling rarely stops early
    false_counts = {True: 0, False: 0}
    for seed in range(seed_count):
        torch.manual_seed(seed)
        layer = nn.Linear(16, 2).requires_grad_(False)
        layer.bias.copy_(-layer.weight.sum(1) / 2)
        model = nn.Sequential(nn.Flatten(), layer)
        images = 0.25 + torch.rand(image_count, 1, 4, 4) / 2
        logits = model(images)
        true_radii = (logits[:, 0] - logits[:, 1]).abs() / (layer.weight[0] - layer.weight[1]).norm()
        options = {"sigma": sigma, "eps": radii, "alpha": alpha, "samples": 2000, "attack_steps": 0, "seed": seed}
        for early_stop in false_counts:
            result = askvit.certify(
                model, (images, logits.argmax(1)), early_stop=early_stop, batch_size=4096, **options
            )
            false_counts[early_stop] += int((result.radius > true_radii).sum())
    for early_stop, false_count in false_counts.items():
        print(f"early_stop={early_stop}: {false_count} false of {seed_count * image_count}, at alpha={alpha}")


def simulate_certification(probabilities, sigma, radii, analyses):
    """Return the certified accuracy at each of `radii`, and the mean sample count, for known vote `probabilities`."""

    def sample_label_votes(rows, sample_count):
        return torch.binomial(torch.full_like(probabilities[rows], sample_count), probabilities[rows]).long()

    certificates = certify_labels(sample_label_votes, len(probabilities), sigma, radii, analyses)
    accuracies = [float((certificates.radius > radius).double().mean()) for radius in radii]
    return accuracies, float(certificates.sample_counts.double().mean())


def measure_cost(directory):
    """Print the passes of a certification, and by simulation the certified accuracy that early stopping loses."""
    record = json.loads((directory / "certificate.json").read_text())
    sigma = record["sigma"]
    radii = record["setup"]["eps"]
    label_votes = torch.tensor(record["per_image"]["label_votes"], dtype=torch.float64)
    sample_counts = torch.tensor(record["per_image"]["samples"], dtype=torch.float64)
    standard_passes = STANDARD_SAMPLES + STANDARD_SELECTION_SAMPLES
    total_passes = sum(record["passes"].values()) / record["images"]
    for name, passes in (("certificates", float(sample_counts.mean())), ("with the attack", total_passes)):
        print(f"Measured, {name}: {passes:,.0f} passes for each image, {standard_passes / passes:.1f}x fewer")

    torch.manual_seed(0)
    frequencies = ((label_votes + 0.5) / (sample_counts + 1)).repeat(SIMULATED_IMAGE_COUNT // record["images"] + 1)
    # Few images of a small sample are near a radius, where the loss occurs. A kernel density estimate fills the gaps.
    kernel_noise = KERNEL_WIDTH * torch.randn_like(frequencies)
    smoothed_frequencies = torch.special.ndtr(torch.special.ndtri(frequencies) + kernel_noise)
    sequential_analyses = plan_analyses(record["setup"]["samples"], record["alpha"])
    standard_analyses = plan_analyses(STANDARD_SAMPLES, record["alpha"], early_stop=False)
    for name, probabilities in (("frequencies", frequencies), ("kernel density", smoothed_frequencies)):
        accuracies, passes = simulate_certification(probabilities, sigma, radii, sequential_analyses)
        standard_accuracies, _ = simulate_certification(probabilities, sigma, radii, standard_analyses)
        print(f"Simulated from the {name}: {passes:,.0f} passes for each image, {standard_passes / passes:.1f}x fewer")
        for radius, accuracy, standard_accuracy in zip(radii, accuracies, standard_accuracies, strict=True):
            loss = 100 * (standard_accuracy - accuracy)
            print(f"  radius {radius:g}: {accuracy:.2%} against {standard_accuracy:.2%}, a loss of {loss:.2f} points")


def time_art(model, sample_count, batch_size, clock):
    """Return the seconds that ART takes to certify one image. They do not depend on its content."""
    from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing

    shape = model.metadata.preprocessing.shape
    classifier = PyTorchRandomizedSmoothing(
        model,
        nn.CrossEntropyLoss(),
        shape,
        model(torch.zeros(1, *shape)).shape[1],
        sample_size=STANDARD_SELECTION_SAMPLES,
        scale=model.metadata.sigma,
        device_type="cpu",
    )
    start_time = clock()
    classifier.certify(np.full((1, *shape), 0.5, np.float32), sample_count, batch_size)
    return clock() - start_time


def measure_speed(run, data, image_count, art_sample_counts, clock):
    """Print the time for each image against ART's, which is extrapolated from its fastest rate."""
    model = askvit.load(run)
    time_art(model, 1, 1, clock)  # imports what ART loads lazily
    batch_size = min(ART_BATCH_SIZES, key=lambda size: time_art(model, 1024, size, clock))
    art_rates = []
    for sample_count in art_sample_counts:
        art_rates.append((sample_count + STANDARD_SELECTION_SAMPLES) / time_art(model, sample_count, batch_size, clock))
        print(f"ART with {sample_count:,} samples and batches of {batch_size}: {art_rates[-1]:,.0f} passes a second")
    art_seconds = (STANDARD_SAMPLES + STANDARD_SELECTION_SAMPLES) / max(art_rates)

    times = []  # from the first shard to the last, which leaves out reading the data, as ART's time does

    def record_time(description, fraction):
        if description == "Certifying":
            times.append(clock())

    result = askvit.certify(model, data, first=image_count, progress=record_time)
    seconds = (times[-1] - times[0]) / image_count
    passes = (result.passes.forward + result.passes.backward) / image_count
    print(f"askvit, with the attack: {passes:,.0f} passes for each image, {passes / seconds:,.0f} passes a second")
    print(f"For each image: {seconds:.2f} s against ART's {art_seconds:.0f} s, {art_seconds / seconds:.1f}x faster")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("soundness")
    commands.add_parser("simulate").add_argument("directory", type=Path)
    speed_parser = commands.add_parser("speed")
    speed_parser.add_argument("run")
    speed_parser.add_argument("--data")
    speed_parser.add_argument("--first", type=int, default=48)
    speed_parser.add_argument("--art-samples", type=int, nargs="+", default=[2000, 4000, 8000])
    speed_parser.add_argument("--cpu-time", action="store_true", help="use CPU time, on a machine that is busy")
    arguments = parser.parse_args()
    if arguments.command == "soundness":
        measure_soundness()
    elif arguments.command == "simulate":
        measure_cost(arguments.directory)
    else:
        clock = time.process_time if arguments.cpu_time else time.perf_counter
        measure_speed(arguments.run, arguments.data, arguments.first, arguments.art_samples, clock)


if __name__ == "__main__":
    main()
