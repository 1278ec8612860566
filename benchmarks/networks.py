"""Measures networks' throughput and peak memory in fp32: inference, input gradient and training step.

    python benchmarks/networks.py rvt_tiny cvt_13=other.py:build resnet_se_vit_21_384@4

A case is NAME[=OTHER][@BATCH]. OTHER is another implementation of the same network, and their runs are interleaved.
Memory is the peak of torch's allocator during the task, including the weights.
"""

import argparse
import time
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile

import askvit
from askvit.runtime.device import resolve_device


def run_inference(network, images):
    with torch.no_grad():
        network.eval()(images)


def compute_input_gradient(network, images):
    images = images.clone().requires_grad_()
    torch.autograd.grad(network.eval()(images)[:, 0].sum(), images)


def run_training_step(network, images):
    """It uses plain SGD, so that the optimizer's cost does not hide the network's."""
    network.train()(images).logsumexp(1).mean().backward()
    torch.optim.SGD(network.parameters(), 1e-6).step()
    network.zero_grad()


TASKS = {"inference": run_inference, "input_gradient": compute_input_gradient, "training_step": run_training_step}


def measure_peak_bytes(task, network, images):
    if images.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        task(network, images)
        return torch.cuda.max_memory_allocated()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        task(network, images)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    peak_allocated_bytes = max(accumulate(event.nbytes() for event in events))
    return peak_allocated_bytes + sum(parameter.nbytes for parameter in network.parameters())


def measure_seconds(task, network, images):
    start_time = time.perf_counter()
    task(network, images)
    if images.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def measure_task(task, networks, images, repeat_count):
    """Return a table cell for each of `networks`, by name. Measuring the memory also serves as the warm-up."""
    peak_bytes = {name: measure_peak_bytes(task, network, images) for name, network in networks.items()}
    durations = {name: [] for name in networks}
    for _ in range(repeat_count):
        for name, network in networks.items():
            durations[name].append(measure_seconds(task, network, images))
    return {name: f"{len(images) / min(durations[name]):.4g} ({peak_bytes[name] / 1e9:.2f})" for name in networks}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--repeats", type=int, default=3, help="the fastest is reported")
    arguments = parser.parse_args()
    device = resolve_device()
    print(
        f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}; images/s (GB) for {arguments.tasks}"
    )

    for case in arguments.cases:
        names, _, requested_batch_size = case.partition("@")
        networks = {name: askvit.load(name, device=str(device)) for name in names.split("=")}
        image_shape = next(iter(networks.values())).metadata.preprocessing.shape
        default_batch_size = 64 if image_shape[1] <= 64 else 8
        images = torch.rand(int(requested_batch_size or default_batch_size), *image_shape, device=device)
        columns = [measure_task(TASKS[name], networks, images, arguments.repeats) for name in arguments.tasks]
        for name in networks:
            cells = " | ".join(column[name] for column in columns)
            print(f"| {name} | {len(images)} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
