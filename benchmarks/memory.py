"""Peak memory of `askvit evaluate` as the number of images grows.

python benchmarks/memory.py MODEL DATA [ATTACKS]
"""

import os
import subprocess
import sys
import tempfile

DEFAULT_ATTACKS = "pgd:steps=3,apgd:steps=3,square:queries=5"

model, data, attacks = [*sys.argv[1:], DEFAULT_ATTACKS][:3]
for image_count in (500, 1000, 5000):
    with tempfile.TemporaryDirectory() as output_directory:
        options = ["--data", data, "--attacks", attacks, "--first", str(image_count), "--out", output_directory]
        process = subprocess.Popen(
            [sys.executable, "-m", "askvit", "evaluate", model, *options], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("askvit failed")
    print(f"{image_count:,} images: {usage.ru_maxrss / 1024:,.0f} MiB")
