"""Compares the time-to-accuracy of askvit's default recipe with two common ones, on the same network and images.

    python benchmarks/training.py DATA usual:40 fast:10 [--ratios 30 20 10]
    python benchmarks/training.py DATA --steps 20      # only the time of a step

A baseline is NAME:MINUTES, or NAME:MINUTES:LR to skip the search for its learning rate.
  usual  torchattacks' PGD-10, AdamW, fp32
  fast   N-FGSM, AdamW, bf16 where the hardware has it
Both get askvit's batch size, augmentation, schedules and clipping, a fused optimizer, and images on the device.
Each uses a learning rate that neither half of it nor twice it beats, by PGD-10 on validation images after a pilot run.
askvit then gets the baseline's time divided by each ratio in turn, until neither its clean accuracy nor its verdict is
lower. Its time covers the whole `askvit.train` call after the images are read, with its validations and files.
"""

import argparse
import tempfile
from dataclasses import dataclass
from functools import cache
from statistics import median

import torch
import torchattacks
from attacks import get_synchronized_time
from torch.nn import functional as F

import askvit
from askvit.data.splits import load_training_split
from askvit.options import Recipe
from askvit.runtime.device import resolve_device
from askvit.runtime.precision import has_native_bf16
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.training import schedules
from askvit.training.augment import augment_batch
from askvit.training.batches import TrainBatch

MODEL_NAME = "ask_vit_nano"
EPS = 8 / 255
BATCH_SIZE = 128
INITIAL_LR = 4e-3
VALIDATION_IMAGE_COUNT = 1000
DEVICE = resolve_device()
RECIPE = Recipe(flip=True)


@dataclass
class BaselineTrainer:
    name: str  # "usual" or "fast"
    images: torch.Tensor
    labels: torch.Tensor

    def train(self, lr, seconds=None, step_count=None):
        """Train for `seconds` or for `step_count`. Return the model, and the elapsed time at 0 and after each step."""
        torch.manual_seed(0)
        num_classes = int(self.labels.max()) + 1
        model = askvit.create_model(MODEL_NAME, num_classes=num_classes, img_size=self.images.shape[-1])
        model = model.to(DEVICE, memory_format=torch.channels_last)
        optimizer = make_optimizer(model)
        elapsed_times = [0.0]
        start_time = get_synchronized_time(DEVICE)
        for images, labels in self.iterate_batches():
            progress = elapsed_times[-1] / seconds if step_count is None else len(elapsed_times) / step_count
            if progress >= 1:
                return model.eval(), elapsed_times
            for group in optimizer.param_groups:
                group["lr"] = lr * schedules.LR_SCHEDULES["linear"](progress)
            eps = EPS * schedules.get_eps_fraction(progress, RECIPE.eps_warmup)
            adversarial_images = self.perturb_batch(model.eval(), images, labels, eps)
            optimizer.zero_grad()
            self.compute_loss(model.train(), adversarial_images, labels).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), RECIPE.clip)
            optimizer.step()
            elapsed_times.append(get_synchronized_time(DEVICE) - start_time)

    def iterate_batches(self):
        generator = torch.Generator(DEVICE).manual_seed(0)
        sample_mask = torch.ones(BATCH_SIZE, dtype=torch.bool, device=DEVICE)
        while True:
            for indices in torch.randperm(len(self.labels), device=DEVICE).split(BATCH_SIZE)[:-1]:
                images = self.images[indices] / 255
                batch = TrainBatch(images, self.labels[indices], sample_mask, BATCH_SIZE, slice(None), generator)
                yield augment_batch(batch, RECIPE), batch.labels

    def perturb_batch(self, model, images, labels, eps):
        if self.name == "usual":
            return torchattacks.PGD(model, eps, eps / 4, 10)(images, labels)
        noise = 2 * eps * (2 * torch.rand_like(images) - 1)
        noisy_images = (images + noise).clamp(0, 1).requires_grad_()
        (gradient,) = torch.autograd.grad(self.compute_loss(model, noisy_images, labels), noisy_images)
        return (noisy_images + eps * gradient.sign()).clamp(0, 1).detach()

    def compute_loss(self, model, images, labels):
        use_bf16 = self.name == "fast" and has_native_bf16(DEVICE)
        with torch.autocast(DEVICE.type, torch.bfloat16, use_bf16):
            return F.cross_entropy(model(images), labels)


def make_optimizer(model):
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": RECIPE.weight_decay}, {"params": vectors, "weight_decay": 0}]
    return torch.optim.AdamW(groups, fused=True)


def train_with_askvit(data, **budget):
    """Return the model, and the time from the last image read to the end of each step and of the call."""
    timestamps = []

    def record_timestamp(description, fraction):
        # The first phase to reach a fraction of 1 is reading the images.
        if timestamps or fraction == 1:
            timestamps.append(get_synchronized_time(DEVICE))

    with tempfile.TemporaryDirectory() as output_directory:
        model = askvit.train(MODEL_NAME, data, eps=EPS, out=output_directory, progress=record_timestamp, **budget)
    timestamps.append(get_synchronized_time(DEVICE))
    return model, [timestamp - timestamps[0] for timestamp in timestamps]


def load_splits(data):
    """Return (images, labels) for training, on `DEVICE`, and for validation."""
    dataset, _ = load_training_split(data)
    preprocessing = PreprocessConfig(max(dataset.sample_shapes()))
    training_set, validation_set = dataset.split_stratified(VALIDATION_IMAGE_COUNT, 0)
    training_data = (training_set.read(preprocessing).to(DEVICE), training_set.labels.to(DEVICE))
    return training_data, (validation_set.read(preprocessing), validation_set.labels)


def compute_median_step_seconds(elapsed_times):
    """The first quarter of the steps is a warm-up."""
    steady_times = elapsed_times[len(elapsed_times) // 4 :]
    return median(torch.tensor(steady_times).diff().tolist())


def measure_step_speedups(data, step_count):
    """Return each baseline's median step time divided by askvit's."""
    (images, labels), _ = load_splits(data)
    _, elapsed_times = train_with_askvit(data, epochs=step_count * BATCH_SIZE / len(labels))
    askvit_seconds = compute_median_step_seconds(elapsed_times)
    line = f"A step of {BATCH_SIZE}: askvit {askvit_seconds * 1e3:.1f} ms"
    speedups = {}
    for name, baseline_step_count in (("fast", step_count), ("usual", max(step_count // 5, 4))):
        _, elapsed_times = BaselineTrainer(name, images, labels).train(INITIAL_LR, step_count=baseline_step_count)
        baseline_seconds = compute_median_step_seconds(elapsed_times)
        speedups[name] = baseline_seconds / askvit_seconds
        line += f", {name} {baseline_seconds * 1e3:.1f} ms"
    print(line)
    return speedups


def search_lr(score_lr):
    """Halve or double the learning rate for as long as `score_lr` improves."""
    score_lr = cache(score_lr)
    lr = INITIAL_LR
    while (best_lr := max(lr, lr / 2, lr * 2, key=score_lr)) != lr:
        lr = best_lr
    return lr


def measure_time_to_accuracy(data, baseline_spec, speedups, image_count, pilot_fraction):
    """Return the highest speedup at which askvit matched the baseline, or None, and the baseline's robust accuracy."""
    name, minutes, *fixed_lr = baseline_spec.split(":")
    training_data, validation_data = load_splits(data)
    trainer = BaselineTrainer(name, *training_data)
    baseline_seconds = 60 * float(minutes)

    def score_lr(lr):
        model, _ = trainer.train(lr, seconds=baseline_seconds * pilot_fraction)
        result = askvit.evaluate(model, validation_data, eps=EPS, attacks="pgd:steps=10")
        print(f"  {name} at {lr:g}: validation {result.clean_accuracy:.1%}, {result.robust_accuracy:.1%}", flush=True)
        return result.robust_accuracy

    def evaluate_model(title, model, elapsed_times):
        result = askvit.evaluate(model, data, eps=EPS, first=image_count)
        metrics = f"{result.clean_accuracy:.1%} clean, {result.robust_accuracy:.1%} verdict"
        print(f"{title}: {elapsed_times[-1]:.1f} s, {len(elapsed_times) - 1:,} steps: {metrics}", flush=True)
        return result

    lr = float(fixed_lr[0]) if fixed_lr else search_lr(score_lr)
    baseline = evaluate_model(f"{name} at {lr:g}", *trainer.train(lr, seconds=baseline_seconds))
    for target_speedup in sorted(speedups, reverse=True):
        model, elapsed_times = train_with_askvit(data, minutes=float(minutes) / target_speedup)
        speedup = baseline_seconds / elapsed_times[-1]
        result = evaluate_model(f"  askvit, {speedup:.1f}x faster", model, elapsed_times)
        if result.clean_accuracy >= baseline.clean_accuracy and result.robust_accuracy >= baseline.robust_accuracy:
            return speedup, baseline.robust_accuracy
    return None, baseline.robust_accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("baselines", nargs="*")
    parser.add_argument("--ratios", type=float, nargs="+", default=[40, 28, 20, 14, 10, 7, 5, 3.5, 2.5])
    parser.add_argument("--images", type=int, default=2000, help="the verdict uses this many of the first test images")
    parser.add_argument("--pick-share", type=float, default=0.1, help="fraction of a baseline's time for a pilot run")
    parser.add_argument("--steps", type=int, help="time this many steps")
    arguments = parser.parse_args()
    if arguments.steps:
        measure_step_speedups(arguments.data, arguments.steps)
    for baseline in arguments.baselines:
        measure_time_to_accuracy(arguments.data, baseline, arguments.ratios, arguments.images, arguments.pick_share)


if __name__ == "__main__":
    main()
