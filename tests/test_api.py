import inspect
import runpy
from pathlib import Path

import pytest

import askvit
from askvit import InputError
from askvit.cli import main

GENERATOR = runpy.run_path(str(Path(__file__).parent.parent / "tools/generate_api.py"))


def test_api_reference_is_current():
    assert GENERATOR["REFERENCE_PATH"].read_text(encoding="utf-8") == GENERATOR["generate_reference"]()


def test_type_stub_is_current():
    assert GENERATOR["STUB_PATH"].read_text(encoding="utf-8") == GENERATOR["generate_stub"]()


@pytest.mark.parametrize("name", ["train", "evaluate", "attack", "explain", "export", "study"])
def test_entry_point_shows_eps_with_its_documentation(name):
    entry_point = getattr(askvit, name)

    assert inspect.signature(entry_point).parameters["eps"].kind == inspect.Parameter.KEYWORD_ONLY
    assert "\n    eps: " in entry_point.__doc__


def test_message_names_keyword_in_python():
    with pytest.raises(InputError, match=r"^batch_size must be .* not 0"):
        askvit.evaluate("ask_vit_nano", "digits", batch_size=0)


def test_message_names_flag_on_command_line(capsys):
    with pytest.raises(SystemExit):
        main(["evaluate", "ask_vit_nano", "--data", "digits", "--batch-size", "0"])

    assert "--batch-size must be" in capsys.readouterr().err
