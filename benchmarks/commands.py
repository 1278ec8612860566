"""Measures the CLI overhead of each command on inputs of unusual sizes, each in a new process.

    python benchmarks/commands.py [CASE ...]

The images are PNG files of smooth noise, tinted by class. The Python call is timed from after its imports. The command
is timed from outside, and its overhead is its time minus that of the whole Python process.
"""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image


@dataclass(frozen=True)
class Case:
    image_count: int
    image_size: int
    channel_count: int
    num_classes: int
    train_options: dict
    evaluate_options: dict


CASES = {
    "10": Case(10, 28, 1, 2, {"epochs": 1}, {}),
    "50000": Case(50_000, 28, 1, 10, {"epochs": 0.05}, {"attacks": "fgsm"}),
    "384px": Case(100, 384, 3, 2, {"epochs": 1, "image_size": 384}, {"attacks": "pgd:steps=5"}),
    "1000-classes": Case(5000, 32, 3, 1000, {"epochs": 0.3}, {"attacks": "pgd:steps=5"}),
}
PYTHON_CALL_SCRIPT = """
import json, sys, time, askvit
name, arguments, options = json.loads(sys.argv[1])
function = getattr(askvit, name)
start_time = time.perf_counter()
function(*arguments, **options)
print(time.perf_counter() - start_time)
"""


def write_images(root, case):
    rng = np.random.default_rng(0)
    class_patterns = rng.integers(40, 216, (case.num_classes, 4, 4, case.channel_count))
    for index in range(case.image_count):
        label = index % case.num_classes
        pixels = class_patterns[label] + rng.integers(-40, 40, (4, 4, case.channel_count))
        image = Image.fromarray(pixels.astype(np.uint8).squeeze())
        image = image.resize((case.image_size, case.image_size), Image.Resampling.BICUBIC)
        class_directory = root / f"class{label}"
        class_directory.mkdir(parents=True, exist_ok=True)
        image.save(class_directory / f"{index}.png", compress_level=1)


def iterate_commands(case):
    """Yield the name, the positional arguments, the options, and the suffix of --out (None if it has no --out)."""
    yield "train", [], {"data": "images", **case.train_options}, ""
    yield "evaluate", ["python-train"], case.evaluate_options, ""
    yield "attack", ["python-train"], {"attacks": "fgsm"}, ""
    yield "predict", ["python-train", "images"], {}, ".csv"
    yield "compare", ["python-evaluate", "command-evaluate"], {}, None
    yield "explain", ["python-train", "images/class0/0.png"], {}, ".png"
    yield "export", ["python-train"], {}, ".pt2"


def run_python(argv, working_directory):
    """Return the process's wall-clock seconds and its standard output."""
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, *argv], cwd=working_directory, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    return time.perf_counter() - start_time, process.stdout


def measure_command(name, arguments, options, output_suffix, working_directory):
    """Return the timings as one line of text."""
    python_options = dict(options)
    command_options = dict(options)
    if output_suffix is not None:
        python_options["out"] = f"python-{name}{output_suffix}"
        command_options["out"] = f"command-{name}{output_suffix}"

    call = json.dumps([name, arguments, python_options])
    process_seconds, output = run_python(["-c", PYTHON_CALL_SCRIPT, call], working_directory)
    call_seconds = float(output.split()[-1])
    flags = [f"--{option.replace('_', '-')}={value}" for option, value in command_options.items()]
    command_seconds, _ = run_python(["-m", "askvit", name, *arguments, *flags], working_directory)
    return (
        f"call {call_seconds:6.2f} s, start-up {process_seconds - call_seconds:5.2f} s, "
        f"the command adds {command_seconds - process_seconds:+.2f} s"
    )


def main():
    for case_name in sys.argv[1:] or CASES:
        case = CASES[case_name]
        with tempfile.TemporaryDirectory() as working_directory:
            write_images(Path(working_directory, "images"), case)
            for name, arguments, options, output_suffix in iterate_commands(case):
                timings = measure_command(name, arguments, options, output_suffix, working_directory)
                print(f"{case_name:13}{name:9} {timings}", flush=True)


if __name__ == "__main__":
    main()
