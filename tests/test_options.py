from dataclasses import fields

import pytest

from askvit import InputError
from askvit.errors import use_flag_names
from askvit.options import AttackOptions, Recipe, TrainOptions, parse_value


def test_unknown_keyword_suggests_nearest_option():
    with pytest.raises(InputError, match="Did you mean label_column"):
        AttackOptions(label_colum="breed")


@pytest.mark.parametrize(
    ("text", "expected"), [("0.5/255", 0.5 / 255), ("-3", -3), ("On", True), ("5,16,0", (5, 16, 0)), ("1/0", "1/0")]
)
def test_parse_value_returns_typed_value(text, expected):
    assert parse_value(text) == expected


def test_exclusive_options_are_named_as_keywords():
    with pytest.raises(InputError, match="limit=1 and first=2 are mutually exclusive"):
        AttackOptions(limit=1, first=2)


def test_exclusive_options_are_named_as_flags_on_command_line():
    with use_flag_names(), pytest.raises(InputError, match="--epochs 1 and --minutes 2 are mutually exclusive"):
        TrainOptions(epochs=1, minutes=2)


def test_options_leave_every_recipe_field_unset():
    assert {getattr(TrainOptions(), field.name) for field in fields(Recipe)} == {None}
