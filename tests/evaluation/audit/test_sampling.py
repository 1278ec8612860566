import time

import pytest
import torch

from askvit.evaluation.audit.sampling import choose_limit, run_pilot, sample_images

LABELS = torch.tensor([0] * 60 + [2] * 30 + [3] * 10)


class SlowImages:
    """An image set that takes 0.1 s to read an image."""

    seconds = 0.0

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return SlowImages(len(range(self.count)[index]))

    def read(self, preprocessing):
        SlowImages.seconds += 0.1 * self.count


def test_sample_has_class_proportions():
    assert LABELS[sample_images(LABELS, 20, 0, "linf")].bincount().tolist() == [12, 0, 6, 2]


def test_sample_contains_smaller_sample():
    assert torch.isin(sample_images(LABELS, 13, 0, "linf"), sample_images(LABELS, 31, 0, "linf")).all()


def test_streams_draw_different_samples():
    assert not torch.equal(sample_images(LABELS, 20, 0, "linf"), sample_images(LABELS, 20, 0, "l2"))


@pytest.mark.parametrize(
    ("image_count", "seconds", "expected"), [(300, 60, None), (900, 60, 500), (900, 0, 50), (50_000, 1e6, 10_000)]
)
def test_limit_follows_reading_time(monkeypatch, image_count, seconds, expected):
    monkeypatch.setattr(time, "monotonic", lambda: SlowImages.seconds)

    assert choose_limit(SlowImages(image_count), None, seconds) == expected


@pytest.fixture
def run_seconds(monkeypatch):
    """The durations whose sum is the time."""
    durations = []
    monkeypatch.setattr(time, "monotonic", lambda: sum(durations))
    return durations


def test_pilot_estimate_is_from_largest_run(run_seconds):
    def evaluate_sample(image_count):
        run_seconds.append(1 + 0.01 * image_count)
        return image_count

    timing = run_pilot(evaluate_sample, max_count=10_000, seconds=40, guessed_seconds_per_image=0.1)

    assert timing.seconds_per_image == pytest.approx(0.01 + 1 / 128)


def test_pilot_continues_until_an_image_is_attacked(run_seconds):
    def evaluate_sample(image_count):
        run_seconds.append(2)
        return image_count - 1

    assert run_pilot(evaluate_sample, max_count=100, seconds=10, guessed_seconds_per_image=10).correct_count == 1
