"""Compares each attack with other libraries' on the same model and images: strength, time and passes.

    python benchmarks/attacks.py MODEL DATA pgd@1000 cw:steps=200/l2@100

A case is ATTACK[/NORM]@IMAGES. A peer's time covers its attack, on frozen weights. askvit's covers its attack, the
model optimization and the verification. The whole `askvit.evaluate` call, which adds the clean pass, is also shown.
"""

import argparse
import time
from dataclasses import dataclass, replace
from functools import partial

import torch
from peers import PEERS, RUNNERS

import askvit
from askvit.attacks.registry import resolve_attacks
from askvit.attacks.verification import verify_candidates
from askvit.classifiers.wrapping import wrap_classifier
from askvit.evaluation.context import open_evaluation_context
from askvit.options import AttackOptions
from askvit.runtime.precision import has_native_bf16
from askvit.storage.serialization import ignore_progress
from askvit.threat_models.lp import LpThreatModel
from askvit.threat_models.registry import make_threat_model

MIN_BUDGET_FOR_PILOT_RUN = 100  # steps or queries
PILOT_RUN_DIVISOR = 20
MINIMUM_NORM_OVERSHOOT = 1.001  # moves a peer's examples off the decision boundary, as askvit's attacks do
PEER_BATCH_SIZE = 1000 if torch.cuda.is_available() else 250


@dataclass
class ModelUsage:
    """Counters that all copies of a model share. `seconds` is valid only on a CPU, since nothing synchronizes."""

    forward_count: int = 0
    backward_count: int = 0
    call_count: int = 0
    seconds: float = 0
    backward_start_time: float = 0

    def __deepcopy__(self, memo):
        return self

    def record_backward_start(self, gradient):
        self.backward_start_time = time.perf_counter()

    def record_backward_end(self, gradient):
        self.seconds += time.perf_counter() - self.backward_start_time
        self.backward_count += len(gradient)


class InstrumentedModel(torch.nn.Module):
    def __init__(self, model, usage):
        super().__init__()
        self.model = model
        self.usage = usage
        self.eval()

    def forward(self, images):
        start_time = time.perf_counter()
        images = images.view_as(images)
        logits = self.model(images)
        self.usage.seconds += time.perf_counter() - start_time
        self.usage.forward_count += len(images)
        self.usage.call_count += 1
        if logits.requires_grad:
            logits.register_hook(self.usage.record_backward_start)
            images.register_hook(self.usage.record_backward_end)
        return logits


def get_synchronized_time(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@dataclass(frozen=True)
class Measurement:
    seconds: float
    usage: ModelUsage
    is_robust: torch.Tensor
    distances: torch.Tensor | None  # of the correctly classified images
    evaluate_seconds: float = 0  # the whole `askvit.evaluate` call


@dataclass(frozen=True)
class AttackBenchmark:
    model: torch.nn.Module
    images: torch.Tensor
    labels: torch.Tensor
    threat: LpThreatModel
    arguments: argparse.Namespace

    def measure_askvit(self, attack, precision):
        usage = ModelUsage()
        model = InstrumentedModel(self.model, usage)
        prior = None
        if attack.required_access == "surrogate":
            prior = InstrumentedModel(askvit.load(self.arguments.prior).requires_grad_(False), usage)
        start_time = get_synchronized_time(self.images.device)
        result = askvit.evaluate(
            model,
            (self.images, self.labels),
            attacks=attack,
            prior=prior,
            precision=precision,
            seed=self.arguments.seed,
            **self.threat.to_dict(),
        )
        evaluate_seconds = get_synchronized_time(self.images.device) - start_time

        attack_result = result.attacks[0]
        distances = attack_result.distance
        if distances is not None:
            distances = distances[result.clean]
        return Measurement(attack_result.seconds, usage, result.robust, distances, evaluate_seconds)

    def measure_peer(self, peer_name, attack):
        usage = ModelUsage()
        model = InstrumentedModel(self.model, usage)
        run_peer = RUNNERS[peer_name]
        batch_size = self.arguments.peer_batch
        with wrap_classifier(self.model, self.images) as reference_model:
            torch.manual_seed(self.arguments.seed)
            batches = zip(self.images.split(batch_size), self.labels.split(batch_size), strict=True)
            start_time = get_synchronized_time(reference_model.device)
            adversarial_batches = [
                run_peer(model, images, labels, self.threat, attack, reference_model.num_classes).detach()
                for images, labels in batches
            ]
            candidates = torch.cat(adversarial_batches)
            seconds = get_synchronized_time(reference_model.device) - start_time
            is_robust, distances = self.verify_peer_candidates(reference_model, attack, candidates)
        return Measurement(seconds, usage, is_robust, distances)

    def verify_peer_candidates(self, reference_model, attack, candidates):
        """Return which images are robust, and the distances of the correctly classified ones."""

        def verify_scaled(scale):
            scaled_candidates = self.images.lerp(candidates, scale).clamp(0, 1)
            return verify_candidates(reference_model, self.threat, scaled_candidates, self.images, self.labels)

        if attack.is_minimum_norm:
            overshoot = MINIMUM_NORM_OVERSHOOT
        else:
            overshoot = 1
            candidates = self.threat.project(candidates, self.images)  # forgives a rounding error beyond epsilon
        is_correct = reference_model.compute_logits(self.images).argmax(1) == self.labels
        original = verify_scaled(1)
        scaled = verify_scaled(overshoot)
        scaled_distances = scaled.distance.where(scaled.is_misclassified, torch.inf)
        distances = original.distance.where(original.is_misclassified, scaled_distances)
        is_robust = is_correct & ~original.is_adversarial & ~scaled.is_adversarial
        return is_robust, distances[is_correct]

    def select_peers(self, attack):
        """Return every peer for a short attack.

        For a long one, return the reference implementation, and the fastest peer in a pilot run if it is 5% faster.
        """
        peer_names = [name for name in PEERS.get((attack.name, self.threat.norm), ()) if name in self.arguments.peers]
        budget_name = "queries" if hasattr(attack, "queries") else "steps"
        if len(peer_names) < 2 or getattr(attack, budget_name) < MIN_BUDGET_FOR_PILOT_RUN:
            return peer_names
        pilot_settings = {name: 2 for name in ("targets", "rounds") if hasattr(attack, name)}
        pilot_settings[budget_name] = max(getattr(attack, budget_name) // PILOT_RUN_DIVISOR, 10)
        pilot_attack = replace(attack, **pilot_settings)
        seconds_by_peer = {name: self.measure_peer(name, pilot_attack).seconds for name in peer_names}
        print(f"  pilot run: {', '.join(f'{name} {seconds:.1f} s' for name, seconds in seconds_by_peer.items())}")
        reference_name = peer_names[0]
        fastest_name = min(seconds_by_peer, key=seconds_by_peer.get)
        if seconds_by_peer[fastest_name] < 0.95 * seconds_by_peer[reference_name]:
            return [reference_name, fastest_name]
        return [reference_name]

    def compare_with_peers(self, attack, precisions):
        """Print the measurements. Return the speedup over the fastest peer at the last of `precisions`, or None."""
        print(f"{attack} at {self.threat}, {len(self.labels):,} images")
        peer_runs = {name: partial(self.measure_peer, name, attack) for name in self.select_peers(attack)}
        askvit_runs = {f"askvit {name}": partial(self.measure_askvit, attack, name) for name in precisions}
        fastest = {}
        for _ in range(self.arguments.repeats):
            for name, measure in (peer_runs | askvit_runs).items():
                measurement = measure()
                if name not in fastest or measurement.seconds < fastest[name].seconds:
                    fastest[name] = measurement
        for name, measurement in fastest.items():
            print_measurement(name, attack, measurement)
        if not peer_runs:
            return None
        peer_seconds = min(fastest[name].seconds for name in peer_runs)
        for name in askvit_runs:
            speedup = peer_seconds / fastest[name].seconds
            print(f"  {name}: {speedup:.2f}x the fastest peer", flush=True)
        return speedup


def load_model_and_images(source, data, image_count, weights=None, split=None):
    """Return the frozen model, and the first `image_count` test images and their labels on its device."""
    options = AttackOptions(weights=weights, first=image_count, split=split)
    with open_evaluation_context(source, data, options, ignore_progress) as context:
        images = context.classifier.to_device(context.data.read(context.preprocessing))
    return context.model.eval().requires_grad_(False), images, context.data.labels.to(images.device)


def print_measurement(name, attack, measurement):
    usage = measurement.usage
    line = (
        f"  {name:13} {measurement.seconds:7.2f} s {int(measurement.is_robust.sum()):5} robust "
        f"{usage.forward_count:9,} F {usage.backward_count:9,} B"
    )
    if measurement.evaluate_seconds:
        line += f"  whole call {measurement.evaluate_seconds:.2f} s"
    if attack.is_minimum_norm and measurement.distances.median().isfinite():
        line += f"  median distance {float(measurement.distances.median()):.5f}"
    if attack.required_access != "gradients" and not torch.cuda.is_available():
        model_fraction = usage.seconds / (measurement.evaluate_seconds or measurement.seconds)
        line += f"  {model_fraction:.0%} in the model, mean batch {usage.forward_count / usage.call_count:.0f}"
    print(line, flush=True)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--linf", default="8/255")
    parser.add_argument("--l2", default="0.5")
    parser.add_argument("--split")
    parser.add_argument("--prior", help="the surrogate for prgf")
    parser.add_argument("--peers", nargs="*", default=list(RUNNERS))
    parser.add_argument("--peer-batch", type=int, default=PEER_BATCH_SIZE)
    parser.add_argument("--repeats", type=int, default=1, help="interleaved; the fastest is reported")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


def main(argv=None):
    """Return the last case's speedup at the default precision."""
    arguments = parse_arguments(argv)
    max_image_count = max(int(case.split("@")[1]) for case in arguments.cases)
    model, images, labels = load_model_and_images(
        arguments.model, arguments.data, max_image_count, split=arguments.split
    )
    precisions = ["fp32"]
    if has_native_bf16(images.device):
        precisions.append("bf16")
    print(f"{arguments.model} on {images.device}, {torch.get_num_threads()} threads, torch {torch.__version__}")

    for case_index, case in enumerate(arguments.cases):
        attack_and_norm, count_text = case.split("@")
        attack_spec, _, norm = attack_and_norm.partition("/")
        norm = norm or "linf"
        image_count = int(count_text)
        (attack,) = resolve_attacks(attack_spec)
        threat = make_threat_model(getattr(arguments, norm), norm)
        benchmark = AttackBenchmark(model, images[:image_count], labels[:image_count], threat, arguments)
        if case_index == 0:  # warm up the kernels and the allocator for both libraries
            warmup = replace(benchmark, threat=make_threat_model(arguments.linf))
            warmup.measure_peer("torchattacks", askvit.attacks.FGSM())
            warmup.measure_askvit(askvit.attacks.FGSM(), precisions[-1])
        speedup = benchmark.compare_with_peers(attack, precisions)
    return speedup


if __name__ == "__main__":
    main()
