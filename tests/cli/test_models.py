import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from askvit.cli.models import CATALOG_PATH

GENERATOR = runpy.run_path(str(Path(__file__).parents[2] / "tools/generate_catalog.py"))


def test_catalog_is_current():
    assert CATALOG_PATH.read_text(encoding="utf-8") == GENERATOR["generate_catalog"]()


@pytest.mark.parametrize(("name", "expected_gmacs"), [("rvt_tiny", 1.284), ("cvt_13", 4.57)])
def test_catalog_has_published_gmacs(name, expected_gmacs):
    (stats,) = (stats for stats in json.loads(CATALOG_PATH.read_bytes()) if stats["name"] == name)

    assert stats["gmacs"] == pytest.approx(expected_gmacs, abs=0.005)


def test_models_command_prints_catalog_without_importing_torch():
    program = "import sys; from askvit.cli import main; main(['models']); assert 'torch' not in sys.modules"

    output = subprocess.check_output([sys.executable, "-c", program], text=True)

    assert "3 x 32 x 32" in next(line for line in output.splitlines() if "ask_vit_nano" in line)
