from pathlib import Path

import pytest

from askvit import InputError
from askvit.storage.config import read_config


def read_text_config(text):
    path = Path("config.toml")
    path.write_text(text)
    return read_config(path)


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ("epochs = 6", "epochs", 6),  # 6.0 would change the hashed name of the run directory
        ('lr = "1/100"', "lr", 0.01),
        ('eps = "8/255"', "eps", "8/255"),
        ('flip = "off"', "flip", False),
        ("mean = [0.5, 0.25]", "mean", "0.5,0.25"),
        ("File-Column = 2", "file_column", "2"),
        ('[switches]\ndepths = "1,2"', "switches", {"depths": (1, 2)}),
    ],
)
def test_read_config_converts_value(text, name, expected):
    assert repr(read_text_config(text)[name]) == repr(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("eps = 8/255", "line 1"),
        ("epoch = 3", "Did you mean epochs?"),
        ('epochs = "many"', "epochs cannot be 'many'"),
        ("seed = 1.5", "seed cannot be 1.5"),
        ("switches = 1", "switches cannot be 1"),
        ("seed = 1\nSeed = 2", "seed twice"),
    ],
)
def test_read_config_rejects_invalid_file(text, message):
    with pytest.raises(InputError, match=message):
        read_text_config(text)
