import io
import logging
import sys

import pytest

from askvit.cli import main, terminal

NAME_WITH_CONTROLS = "cat\x1b]0;title\x07\x9b2J"
ESCAPED_NAME = r"cat\x1b]0;title\x07\x9b2J"


def log_warning(text):
    with terminal.configure_output(is_main_process=True):
        logging.getLogger("askvit.data").warning("%s", text)


def show_progress(text):
    with terminal.show_progress() as progress:
        progress(text, 0)


@pytest.mark.parametrize(
    "print_text", [terminal.print_lines, lambda text: terminal.print_table(["a"], [[text]]), log_warning, show_progress]
)
def test_control_characters_are_escaped(print_text, capsys):
    print_text(NAME_WITH_CONTROLS)

    assert ESCAPED_NAME in "".join(capsys.readouterr())


def test_control_characters_in_error_are_escaped(capsys):
    with pytest.raises(SystemExit):
        main(["compare", NAME_WITH_CONTROLS])

    assert ESCAPED_NAME in capsys.readouterr().err


def test_name_outside_console_encoding_is_escaped(monkeypatch):
    output = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output, encoding="cp1252"))

    with terminal.configure_output(is_main_process=True):
        terminal.print_lines("\u732b")

    assert output.getvalue().strip() == rb"\u732b"


def test_repeated_progress_description_is_logged_once(capsys):
    with terminal.show_progress() as progress:
        for description in ("first", "first", "second"):
            progress(description, 0)

    assert capsys.readouterr().err.split() == ["first", "second"]
