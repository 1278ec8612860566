import pytest
import torch

from askvit import InputError
from askvit.classifiers.batching import BatchSizeLimit, run_in_batches


def get_batch_sizes(image_count, batch_size, memory_limit, limit=None):
    """Return the sizes of the batches that ran, if those above `memory_limit` run out of memory."""

    def run_batch(batch):
        if len(batch) > memory_limit:
            raise torch.OutOfMemoryError
        return (torch.tensor([len(batch)]),)

    (sizes,) = run_in_batches(run_batch, [torch.zeros(image_count)], batch_size, limit or BatchSizeLimit())
    return sizes.tolist()


def test_batches_have_equal_sizes():
    assert get_batch_sizes(9, batch_size=8, memory_limit=8) == [5, 4]


def test_empty_input_runs_as_one_batch():
    assert get_batch_sizes(0, batch_size=8, memory_limit=8) == [0]


def test_batch_size_is_halved_until_it_fits():
    assert get_batch_sizes(8, batch_size=8, memory_limit=3) == [2, 2, 2, 2]


def test_halved_batch_size_persists():
    limit = BatchSizeLimit()
    get_batch_sizes(8, batch_size=8, memory_limit=4, limit=limit)

    assert get_batch_sizes(8, batch_size=8, memory_limit=8, limit=limit) == [4, 4]


def test_out_of_memory_on_one_image_is_an_input_error():
    with pytest.raises(InputError, match="one image"):
        get_batch_sizes(4, batch_size=4, memory_limit=0)
