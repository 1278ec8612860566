from types import SimpleNamespace

import numpy as np
import pytest
import torch

from askvit.classifiers.function_outputs import convert_output
from askvit.errors import InputError

SCORES = torch.tensor([[1.0, 2.0, 0.0], [4.0, 3.0, 5.0]])


@pytest.mark.parametrize(
    "output",
    [
        SCORES,
        SCORES.long(),
        SCORES.double().numpy(),
        SCORES.flip(0).numpy()[::-1],
        SCORES.tolist(),
        list(SCORES),
        list(SCORES.split(1)),
        list(SCORES.numpy()),
        tuple(SCORES),
        (SCORES, None),
        {"logits": SCORES.tolist()},
        SimpleNamespace(logits=SCORES),
    ],
)
def test_scores_are_read_from_any_container(output):
    assert convert_output(output, 2).tolist() == SCORES.tolist()


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ([2, 0], [2, 0]),
        ((2, 0), [2, 0]),
        ([True, False], [1, 0]),
        (torch.tensor([[2], [0]]), [2, 0]),
        (list(torch.tensor([2, 0])), [2, 0]),
        (np.array([2, 0], np.uint8), [2, 0]),
        (["cat", "dog"], ["cat", "dog"]),
        (np.array([b"cat", b"dog"]), ["cat", "dog"]),
        ([2, None], [2, "None"]),
    ],
)
def test_labels_are_read_from_any_container(output, expected):
    assert convert_output(output, 2) == expected


@pytest.mark.parametrize(("output", "expected"), [(2, [2]), ("cat", ["cat"]), (torch.tensor(2), [2])])
def test_the_label_of_one_image_may_be_a_scalar(output, expected):
    assert convert_output(output, 1) == expected


@pytest.mark.parametrize(
    "output", [None, [], [1, 2, 3], [[1.0, 2.0], [3.0]], torch.zeros(2, 3, 4), [{"label": 1}, {"label": 2}]]
)
def test_other_outputs_are_refused(output):
    with pytest.raises(InputError, match="must return scores"):
        convert_output(output, 2)
