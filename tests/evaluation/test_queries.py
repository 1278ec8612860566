import tempfile

import pytest
import torch
from helpers import Linear

import askvit
from askvit import InputError
from askvit.attacks import state
from askvit.evaluation import checkpoint

MODEL = Linear(3, shape=(1, 3, 4), count=24)
EPS = MODEL.get_median_eps("linf")
PROBE_COUNT = 39  # the queries with which each run identifies a function that returns labels


class Service:
    """Returns the labels of `model` and counts the images. It raises on the call that exceeds `max_count`."""

    def __init__(self, max_count=torch.inf, model=MODEL):
        self.max_count = max_count
        self.model = model
        self.count = 0

    def __call__(self, images):
        self.count += len(images)
        if self.count > self.max_count:
            self.failed_count = len(images)
            raise ConnectionError("Service unavailable")
        return self.convert_logits(self.model(images))

    def convert_logits(self, logits):
        return logits.argmax(1).tolist()


class ScoreService(Service):
    def convert_logits(self, logits):
        return logits.tolist()


class GradientService(Service):
    def convert_logits(self, logits):
        return logits


class StochasticService(Service):
    def convert_logits(self, logits):
        return (logits + 0.01 * torch.randn_like(logits)).tolist()


@pytest.fixture(autouse=True)
def use_three_shards_and_no_report(monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoint, "write_report", lambda *arguments: None)
    monkeypatch.setitem(state.SHARD_LIMITS, "cpu", (2**23, 8))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def evaluate_rays(service, **options):
    return askvit.evaluate(service, MODEL.data, eps=EPS, attacks="rays:queries=40", **options)


def interrupt_rays(service, **options):
    with pytest.raises(ConnectionError) as caught:
        evaluate_rays(service, **options)
    return caught.value


@pytest.mark.parametrize(
    ("service_class", "options", "max_queries"),
    [
        (Service, {"eps": [EPS / 2, EPS]}, 700),
        (Service, {"norm": "l2", "eps": 0.05, "attacks": "cgba,verdict"}, 1500),
        (ScoreService, {"eps": EPS}, 700),
        (GradientService, {"eps": EPS}, 300),
        (StochasticService, {"eps": EPS, "eot_samples": 2}, 4000),
    ],
)
def test_every_query_is_counted_and_the_limit_holds(service_class, options, max_queries):
    service = service_class()

    result = askvit.evaluate(service, MODEL.data, max_queries=max_queries, **options)

    assert result.query_count == service.count
    assert 0.8 * max_queries < service.count <= max_queries
    assert any("ended the search" in warning for warning in result.warnings)


def test_the_limit_is_shared_evenly_between_shards():
    result = askvit.evaluate(Service(), MODEL.data, eps=1e-6, max_queries=1000)

    queries = result.attacks[0].queries
    assert queries.max() - queries.min() <= 2


def test_a_minimum_norm_attack_keeps_its_distances_at_the_limit():
    result = askvit.evaluate(Service(), MODEL.data, norm="l2", attacks="cgba", max_queries=600)

    assert result.attacks[0].distance.isfinite().all()


def test_a_limit_below_the_image_count_is_refused():
    service = Service()

    with pytest.raises(InputError, match="max_queries=20 is too small"):
        evaluate_rays(service, max_queries=20)

    assert service.count <= 20


def test_a_limit_that_would_truncate_the_corruptions_is_refused():
    model = Linear(count=4)

    with pytest.raises(InputError, match="too small"):
        askvit.evaluate(Service(model=model), model.data, threat="corruptions:only=contrast", max_queries=50)


def test_a_limit_on_a_module_is_refused():
    with pytest.raises(InputError, match="limits the calls of a function"):
        evaluate_rays(MODEL, max_queries=1000)


def test_a_rerun_repeats_only_the_probes_and_the_failed_batch():
    uninterrupted_service = Service()
    expected = evaluate_rays(uninterrupted_service)
    failing_service = Service(max_count=450)  # in the second shard
    error = interrupt_rays(failing_service)
    service = Service()

    result = evaluate_rays(service, out=error.resume_directory)

    assert torch.equal(result.robust, expected.robust)
    assert result.query_count == failing_service.count + service.count
    assert result.query_count == uninterrupted_service.count + PROBE_COUNT + failing_service.failed_count


def test_the_limit_covers_interrupted_runs(tmp_path):
    failing_service = Service(300)
    interrupt_rays(failing_service, out=tmp_path / "out", max_queries=600)
    service = Service()

    evaluate_rays(service, out=tmp_path / "out", max_queries=600)

    assert failing_service.count + service.count <= 600


def test_the_journal_of_another_function_is_refused(tmp_path):
    interrupt_rays(Service(200), out=tmp_path / "out")

    with pytest.raises(InputError, match="other outputs"):
        evaluate_rays(Service(model=Linear(3, shape=(1, 3, 4), seed=1)), out=tmp_path / "out")


def test_a_finished_evaluation_leaves_no_temporary_directory(tmp_path):
    evaluate_rays(Service())

    assert not list(tmp_path.glob("askvit-*"))
