"""Measures the default recipe on imbalanced data, on few images, and against rotation and corruptions.

    python benchmarks/hardening.py imbalanced CIFAR [--seeds 3] [--model MODEL]
    python benchmarks/hardening.py few-shot MINI_IMAGENET [--model MODEL] [--set image_size=84]
    python benchmarks/hardening.py threats CIFAR

imbalanced  900 cars and 100 trucks at 2/255. By default the model is subjects.py's CNN, trained on the other classes.
few-shot    40 images of every tenth class at 2/255. MINI_IMAGENET is searched for directories named by WordNet id.
threats     subjects.py's CNN without an attack, against rotation, and against all corruptions but UNSEEN_CORRUPTIONS.

--validation scores training images that the runs do not use, instead of the test images. Tune with it.
"""

import argparse
import copy
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
import subjects
import torch
from PIL import Image

import askvit
from askvit.data.splits import load_evaluation_split
from askvit.options import parse_settings
from askvit.runtime.preprocess_config import PreprocessConfig

EPS = 2 / 255
CAR = 1
TRUCK = 9
TRAINING_IMAGE_COUNT = 6000
SHOT_COUNT = 40
FEW_SHOT_TEST_COUNT = 30  # of each class
ROTATION = "spatial:degrees=30:shift=0"
UNSEEN_CORRUPTIONS = "shot_noise+motion_blur+snow+pixelate"  # one of each family


def load_cifar(path, split):
    images = load_evaluation_split(path, split)
    return images[:20_000].read(PreprocessConfig((3, 32, 32))), images.labels[:20_000]


def load_cifar_splits(arguments):
    """Return the images and labels to train on, and those to score."""
    images, labels = load_cifar(arguments.data, "train")
    scored_data = (images[12_000:], labels[12_000:]) if arguments.validation else load_cifar(arguments.data, "test")
    return (images[:12_000], labels[:12_000]), scored_data


def train_model(model, data, **options):
    """Train on all of `data` except its validation images. With a test split of one image, none is held out."""
    images, labels = (tensor.numpy() for tensor in data)
    images = images.transpose(0, 2, 3, 1)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "data.npz")
        np.savez(path, x_train=images, y_train=labels, x_test=255 - images[:1], y_test=labels[:1])
        return askvit.train(model, path, out=Path(directory, "run"), **options)


def make_cnn():
    torch.manual_seed(0)
    return subjects.cifar10()


def select_vehicles(data, car_count, truck_count):
    images, labels = data
    indices = torch.cat([(labels == CAR).nonzero()[:car_count, 0], (labels == TRUCK).nonzero()[:truck_count, 0]])
    return images[indices], (labels[indices] == TRUCK).long()


def pretrain_cnn(data):
    images, labels = data
    is_other = (labels != CAR) & (labels != TRUCK)
    other_labels = labels[is_other].unique(return_inverse=True)[1]
    network = make_cnn()
    network[-1] = torch.nn.Linear(network[-1].in_features, 8)
    return train_model(network, (images[is_other], other_labels), eps=0, epochs=3).network


def measure_imbalanced(arguments, options):
    training_data, scored_data = load_cifar_splits(arguments)
    pretrained_model = arguments.model or pretrain_cnn(training_data)
    scored_vehicles = select_vehicles(scored_data, arguments.images // 2, arguments.images // 2)
    accuracies = []
    for seed in range(arguments.seeds):
        vehicles = select_vehicles(training_data, 900, 100)
        model = train_model(copy.deepcopy(pretrained_model), vehicles, eps=EPS, seed=seed, **options)
        result = askvit.evaluate(model, scored_vehicles)
        accuracies.append(result.balanced_robust_accuracy)
        print(f"Seed {seed}: {result.clean_accuracy:.1%} clean, {accuracies[-1]:.1%} balanced robust", flush=True)
    print(f"Mean: {fmean(accuracies):.1%} balanced robust")


def load_mini_imagenet(root, start, count):
    class_directories = sorted(Path(root).rglob("n" + "[0-9]" * 8), key=lambda path: path.name)
    class_directories = class_directories[:: len(class_directories) // 10]
    paths = [path for directory in class_directories for path in sorted(directory.iterdir())[start : start + count]]
    images = torch.from_numpy(np.stack([Image.open(path).convert("RGB") for path in paths])).permute(0, 3, 1, 2)
    return images, torch.arange(len(class_directories)).repeat_interleave(count)


def measure_few_shot(arguments, options):
    training_data = load_mini_imagenet(arguments.data, 0, SHOT_COUNT)
    start = SHOT_COUNT + FEW_SHOT_TEST_COUNT * arguments.validation
    scored_data = load_mini_imagenet(arguments.data, start, min(arguments.images // 10, FEW_SHOT_TEST_COUNT))
    source = arguments.model or "timm:resnet18.a1_in1k"
    result = askvit.evaluate(train_model(source, training_data, eps=EPS, **options), scored_data)
    print(f"{source}: {result.clean_accuracy:.1%} clean, {result.robust_accuracy:.1%} robust")


def measure_threats(arguments, options):
    training_data, scored_data = (
        tuple(tensor[:count] for tensor in data)
        for data, count in zip(load_cifar_splits(arguments), (TRAINING_IMAGE_COUNT, arguments.images), strict=True)
    )
    seen = f"corruptions:exclude={UNSEEN_CORRUPTIONS}"
    unseen = f"corruptions:only={UNSEEN_CORRUPTIONS}"
    runs = [
        ({"eps": 0}, [ROTATION, seen, unseen]),
        ({"threat": ROTATION}, [ROTATION]),
        ({"threat": seen}, [seen, unseen]),
    ]
    for run_options, threats in runs:
        model = train_model(make_cnn(), training_data, **run_options | options)
        for threat in threats:
            result = askvit.evaluate(model, scored_data, threat=threat)
            accuracies = f"{result.clean_accuracy:.1%} clean, {result.robust_accuracy:.1%} robust"
            print(f"Trained with {run_options}, under {threat}: {accuracies}", flush=True)


BENCHMARKS = {"imbalanced": measure_imbalanced, "few-shot": measure_few_shot, "threats": measure_threats}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("data")
    parser.add_argument("--model")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--images", type=int, default=300, help="the number of images to score")
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="options of askvit.train")
    arguments = parser.parse_args()
    BENCHMARKS[arguments.benchmark](arguments, parse_settings(arguments.set))


if __name__ == "__main__":
    main()
