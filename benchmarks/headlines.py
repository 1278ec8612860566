"""Measures every headline speedup in one run, with its peer, hardware and method. It uses a GPU if there is one.

    python benchmarks/headlines.py [MODEL] DATA [--short]

MODEL is an adversarially trained model for DATA, such as a run of `askvit train` on CIFAR-10. --short ends within
8 minutes on 2 cores for a model of half a million parameters. It uses fewer images and shorter training, and omits
the comparison with PGD-10 training, which cannot reach 30% in that time.
"""

import platform
import re
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import attacks
import loading
import torch
import training
import verdict
from arguments import make_parser

from askvit.data.splits import load_training_split
from askvit.report.tables import Table
from askvit.runtime.device import resolve_device
from askvit.runtime.pixel_conversion import to_pil
from askvit.runtime.precision import has_native_bf16
from askvit.runtime.preprocess_config import PreprocessConfig


@dataclass(frozen=True)
class Workload:
    verdict_image_count: int
    pgd_image_count: int
    file_count: int
    step_count: int
    speedups_by_baseline: dict  # the time-to-accuracy speedups to try


# By device type and --short.
WORKLOADS = {
    ("cpu", True): Workload(64, 500, 10_000, 16, {"fast:1:0.004": (2, 1.2)}),
    ("cpu", False): Workload(
        1000, 1000, 50_000, 50, {"fast:10": (3.5, 2.5, 2, 1.5, 1.2), "usual:45": (22, 17, 13, 10, 7)}
    ),
    ("cuda", True): Workload(1000, 1000, 10_000, 200, {"fast:0.75": (20, 14, 10, 7, 5, 3)}),
    ("cuda", False): Workload(1000, 1000, 50_000, 400, {"fast:10": (20, 14, 10, 7, 5, 3), "usual:2": (80, 50, 30, 20)}),
}
PEER_MODULES = {"torchattacks": "torchattacks", "adv-lib": "adv_lib"}
BASELINE_TITLES = {"fast": "N-FGSM with AdamW", "usual": "torchattacks' PGD-10 with AdamW"}


def get_cpu_name():
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.exists() and (match := re.search(r"model name\s*: (.*)", cpuinfo_path.read_text())):
        return match[1]
    return platform.machine()


def describe_hardware(device):
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{torch.get_num_threads()} threads of {get_cpu_name()}"
    bf16_support = "with" if has_native_bf16(device) else "without"
    return f"{name}, {bf16_support} bf16, torch {torch.__version__}"


def measure_loading_speedup(data, file_count):
    dataset = load_training_split(data)[0][:file_count]
    images = dataset.read(PreprocessConfig(max(dataset.sample_shapes())))
    with tempfile.TemporaryDirectory() as root:
        for index, (image, label) in enumerate(zip(images, dataset.labels.tolist(), strict=True)):
            class_directory = Path(root, str(label))
            class_directory.mkdir(exist_ok=True)
            to_pil(image).save(class_directory / f"{index}.jpg")
        return loading.measure_speedup(root)


def measure_headlines(model, data, is_short, device):
    """Yield the task, the speedup, the peer and the method of each headline."""
    workload = WORKLOADS[device.type, is_short]

    image_count = workload.verdict_image_count
    speedup, peer_robust_count, robust_count = verdict.main([model, data, "--images", str(image_count)])
    method = (
        f"Linf 8/255 on {image_count:,} images, median of 3 seeds. "
        f"Robust: {robust_count}, and {peer_robust_count} by the peer"
    )
    yield "The verdict", speedup, "pyautoattack, standard", method

    peer_names = [name for name, module in PEER_MODULES.items() if find_spec(module)]
    speedup = attacks.main([model, data, f"pgd@{workload.pgd_image_count}", "--repeats", "2", "--peers", *peer_names])
    method = f"{workload.pgd_image_count:,} images, with verification; the best of 2"
    yield "PGD-20", speedup, f"The fastest of {', '.join(peer_names)}", method

    method = f"{training.MODEL_NAME}, {training.BATCH_SIZE} images, the median step"
    for name, speedup in training.measure_step_speedups(data, workload.step_count).items():
        yield "A training step", speedup, BASELINE_TITLES[name], method

    image_count = 200 if is_short else 2000
    for baseline_spec, speedups in workload.speedups_by_baseline.items():
        name, minutes, *_ = baseline_spec.split(":")
        speedup, accuracy = training.measure_time_to_accuracy(data, baseline_spec, speedups, image_count, 0.1)
        method = f"Time to the peer's clean accuracy and its verdict of {accuracy:.1%}, which took it {minutes} min"
        if not speedup:
            method += f". Not reached at {min(speedups)}x"
        yield "Training", speedup, BASELINE_TITLES[name], method

    speedup = measure_loading_speedup(data, workload.file_count)
    yield "Loading", speedup, "ImageFolder and DataLoader", f"3 epochs of {workload.file_count:,} JPEG files"


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--short", action="store_true")
    arguments = parser.parse_args()
    device = resolve_device()
    rows = []
    for task, speedup, peer, method in measure_headlines(arguments.model, arguments.data, arguments.short, device):
        rows.append([task, f"{speedup:.1f}x" if speedup else "none", peer, method])
    table = Table(["Work", "Faster", "Peer", "Method"], rows, f"On {describe_hardware(device)}.")
    print(f"\n{table.markdown()}")


if __name__ == "__main__":
    main()
