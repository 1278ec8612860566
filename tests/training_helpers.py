"""Batches, trainers and short runs for the tests of training, and for their subprocesses."""

import json
from pathlib import Path

import torch
from helpers import make_cnn

import askvit
from askvit.classifiers.module import ModuleClassifier
from askvit.options import Recipe
from askvit.runtime.distributed import DistributedContext
from askvit.threat_models.lp import Linf
from askvit.training.batches import TrainBatch
from askvit.training.trainer import Trainer

CPU = torch.device("cpu")
THREAT_MODEL = Linf(0.03)
PGD_10_RECIPE = Recipe(objective="pgd", attack_steps=10, shift=False)


def make_batch(images, labels=None):
    is_original = torch.ones(len(images), dtype=torch.bool)
    return TrainBatch(images, labels, is_original, len(images), slice(None), torch.Generator().manual_seed(0))


def make_trainer(model, recipe=PGD_10_RECIPE, accumulate=1, **classifier_fields):
    classifier = ModuleClassifier(model, CPU, num_classes=4, **classifier_fields)
    return Trainer(classifier, model, recipe, DistributedContext(), accumulate)


def train_cnn(out, **options):
    """Train a CNN with BatchNorm, dropout and an EMA, for 5 steps in each epoch."""
    model, data = make_cnn(count=60)
    return askvit.train(model, data, out=out, **{"epochs": 2, "ema": 0.2} | options)


def read_record(directory):
    return json.loads(Path(directory, "run.json").read_text())


def read_outcome(directory):
    """Return the history without its timings, and the bytes of the best weights."""
    history = [metrics | {"seconds": 0} for metrics in read_record(directory)["history"]]
    return history, Path(directory, "best.safetensors").read_bytes()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
