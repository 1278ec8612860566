"""`askvit models`."""

import json
from pathlib import Path

from askvit.cli import terminal

CATALOG_PATH = Path(__file__).with_name("models.json")  # tools/generate_catalog.py measures it


def list_models() -> None:
    """List the registered models, with their parameter count, GMACs and input size."""
    rows = []
    for stats in json.loads(CATALOG_PATH.read_bytes()):
        parameters = f"{stats['parameter_count']:,}"
        input_size = " x ".join(map(str, stats["input_size"]))
        rows.append((stats["name"], parameters, f"{stats['gmacs']:.3f}", input_size, f"{stats['num_classes']:,}"))
    terminal.print_table(("Model", "Parameters", "GMACs", "Input", "Classes"), rows)
