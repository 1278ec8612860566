"""Every layout of the same data gives the same images and labels."""

import gzip
import os
import pickle
import shutil
import struct
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import CLASS_COLORS, TINY_SWITCHES, write_classes, write_parquet
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import askvit
from askvit import InputError
from askvit.data import layouts
from askvit.data.arrays import from_arrays
from askvit.data.reading import Reading
from askvit.data.splits import load_evaluation_split, load_training_split, resolve_data_path
from askvit.errors import use_flag_names
from askvit.runtime.pixel_conversion import to_float, to_uint8
from askvit.runtime.preprocess_config import PreprocessConfig
from askvit.studies.datasets import describe_dataset

IMAGE_COUNT = 36
IMAGES = np.random.default_rng(0).integers(0, 256, (IMAGE_COUNT, 32, 32, 3), np.uint8)
TENSOR_IMAGES = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)
LABELS = [index // 12 for index in range(IMAGE_COUNT)]
CLASS_NAMES = ["ant", "bee", "cat"]
WORDNET_IDS = ["n01532829", "n01558993", "n01704323"]
TABLE_TEXT = "filename,label\n" + "".join(
    f"{index:02}.png,{CLASS_NAMES[label]}\n" for index, label in enumerate(LABELS)
)
TABLE_VARIANTS = {
    "clean": TABLE_TEXT,
    "semicolons": TABLE_TEXT.replace(",", ";"),
    "tabs": TABLE_TEXT.replace(",", "\t"),
    "excel": "\ufeffsep=;\r\n" + TABLE_TEXT.replace(",", ";").replace("\n", ";;\r\n"),
    "header case": TABLE_TEXT.replace("filename,label", "File Name, LABEL "),
    "blank rows": TABLE_TEXT.replace("\n", "\n\n,\n"),
    "title": "Image labels, by file\nImage\n\n" + TABLE_TEXT,
    "quoted": '"' + TABLE_TEXT.replace(",", '", "').replace("\n", '"\n"')[:-1],
    "more columns": "".join(f"{index or 'id'},{line},x\n" for index, line in enumerate(TABLE_TEXT.splitlines())),
    "no suffixes": TABLE_TEXT.replace(".png", "").replace("filename", "id"),
    "windows paths": TABLE_TEXT.replace("\n0", "\nimages\\0").replace("\n1", "\nC:\\old\\images\\1"),
    "no header": TABLE_TEXT.replace("filename,label\n", ""),
    "repeated": TABLE_TEXT + TABLE_TEXT,
}


class MakesDirectoryOnLoad:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def read_samples(data, split=None, channel_count=3, data_options=None):
    """Return each image's bytes in (H, W, C) order, with its class name, or its label if classes have no names."""
    image_set = load_evaluation_split(data, split, data_options)
    images = to_uint8(image_set.read(PreprocessConfig((channel_count, 32, 32)))).permute(0, 2, 3, 1).numpy()
    labels = image_set.labels.tolist()
    if image_set.class_names:
        labels = [image_set.class_names[label] for label in labels]
    return [(image.tobytes(), label) for image, label in zip(images, labels, strict=True)]


def get_expected_samples(indices=range(IMAGE_COUNT)):
    return [(IMAGES[index].tobytes(), CLASS_NAMES[LABELS[index]]) for index in indices]


def make_parent(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def write_image(path, index):
    Image.fromarray(IMAGES[index]).save(make_parent(path))


def write_pickle(path, value, protocol=2):
    make_parent(path).write_bytes(pickle.dumps(value, protocol))


def write_idx(name, array, header_shape=None):
    header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *(header_shape or array.shape))
    content = header + array.tobytes()
    if name.endswith(".gz"):
        content = gzip.compress(content)
    make_parent(f"MNIST/raw/{name}").write_bytes(content)


def make_class_directories():
    for index, label in enumerate(LABELS):
        write_image(f"data/{CLASS_NAMES[label]}/{index:02}.png", index)
    return "data"


def make_npz_file():
    np.savez("data.npz", images=IMAGES, labels=LABELS, class_names=CLASS_NAMES)
    return "data.npz"


def make_npz_directory():
    np.savez(make_parent("data/Test.npz"), images=IMAGES, labels=LABELS, class_names=CLASS_NAMES)
    np.savez("data/train.npz", images=IMAGES[:2], labels=LABELS[:2])
    return "data"


def make_parquet_directory():
    write_parquet(make_parent("data/test-0.parquet"), IMAGES[:7], LABELS[:7], CLASS_NAMES)
    write_parquet("data/test-1.parquet", IMAGES[7:], LABELS[7:], CLASS_NAMES)
    write_parquet("data/train-0.parquet", IMAGES[:2], LABELS[:2], CLASS_NAMES)
    return "data"


def make_image_folder():
    return ImageFolder(make_class_directories())


def make_data_loader():
    return DataLoader(ImageFolder(make_class_directories(), ToTensor()), batch_size=5)


@pytest.fixture
def image_files():
    for index in range(IMAGE_COUNT):
        write_image(f"data/images/{index:02}.png", index)


@pytest.fixture(scope="module")
def mini_imagenet(tmp_path_factory):
    """Three splits of one class each, in the layouts "directories", "flat", "nested" and "caches"."""
    root = tmp_path_factory.mktemp("mini_imagenet")
    for label, split in enumerate(("val", "train", "test")):
        indices = range(12 * label, 12 * label + 12)
        class_id = WORDNET_IDS[label]
        for index in indices:
            for directory in (f"directories/{split}/{class_id}", "flat/images", f"nested/images/{class_id}"):
                write_image(root / directory / f"{index:02}.png", index)
        table_text = "filename,label\n" + "".join(f"{index:02}.png,{class_id}\n" for index in reversed(indices))
        for layout in ("flat", "nested"):
            (root / layout / f"{split}.csv").write_text(table_text)
        content = {"image_data": IMAGES[indices], "class_dict": defaultdict(list, {class_id: list(range(12))})}
        write_pickle(root / f"caches/mini-imagenet-cache-{split}.pkl", content)
    return root


@pytest.fixture
def hub_requests(monkeypatch):
    """The calls to a mock of the hub, whose cache has CIFAR-10's test split and half of its train split."""
    requests = []

    def snapshot_download(repository, repo_type, allow_patterns):
        requests.append((repository, repo_type, allow_patterns))
        return "cache"

    write_parquet(make_parent("cache/plain_text/test-00000-of-00001.parquet"), IMAGES, LABELS, CLASS_NAMES)
    write_parquet("cache/plain_text/train-00000-of-00002.parquet", IMAGES, LABELS, CLASS_NAMES)
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return requests


@pytest.mark.parametrize(
    "make_data",
    [
        make_class_directories,
        make_npz_file,
        make_npz_directory,
        make_parquet_directory,
        make_image_folder,
        make_data_loader,
    ],
)
def test_layout_gives_images_and_class_names(make_data):
    assert read_samples(make_data()) == get_expected_samples()


@pytest.mark.parametrize(
    "data",
    [(TENSOR_IMAGES / 255, torch.tensor(LABELS)), (IMAGES, LABELS), TensorDataset(TENSOR_IMAGES, torch.tensor(LABELS))],
    ids=["float tensors", "uint8 arrays", "dataset"],
)
def test_data_in_memory_gives_images_and_labels(data):
    image_set = load_evaluation_split(data)

    assert torch.equal(to_float(image_set.read(PreprocessConfig((3, 32, 32)))), TENSOR_IMAGES / 255)
    assert image_set.labels.tolist() == LABELS


def test_training_uses_train_shards_of_parquet_directory():
    images, _ = load_training_split(make_parquet_directory())

    assert len(images) == 2


@pytest.mark.parametrize("data_options", [None, {"layout": "npy"}], ids=["detected", "selected"])
def test_new_layout_needs_one_module_and_one_table_entry(data_options, monkeypatch):
    def read(root, options):
        paths = [root.path / "images.npy", root.path / "labels.npy"]
        if not set(paths) <= set(root.files):
            return None
        load_split = partial(from_arrays, str(root.path), *map(np.load, paths), CLASS_NAMES)
        return Reading("npy files", {"test": load_split}, used_files=paths)

    monkeypatch.setitem(sys.modules, "askvit.data.sources.npy", SimpleNamespace(read=read))
    monkeypatch.setitem(layouts.CONTAINER_LAYOUTS, "npy", "npy")
    np.save(make_parent("data/images.npy"), IMAGES)
    np.save("data/labels.npy", LABELS)

    assert read_samples("data", data_options=data_options) == get_expected_samples()


def test_ambiguous_layout_message_names_keyword_or_flag():
    make_class_directories()
    make_npz_directory()

    with pytest.raises(InputError, match="layout='npz' or layout='class-directories'"):
        load_evaluation_split("data")
    with use_flag_names(), pytest.raises(InputError, match="--layout npz or --layout class-directories"):
        load_evaluation_split("data")


def test_split_directories_match_in_any_case():
    write_classes(Path("data/Train"), CLASS_COLORS, count=3)
    write_classes(Path("data/VAL"), CLASS_COLORS, count=1)

    training_images, load_test_images = load_training_split("data")

    assert len(training_images) == 9
    assert len(load_test_images()) == 3
    assert len(load_evaluation_split("data")) == 3
    assert len(load_evaluation_split("data", "train")) == 9


def test_directory_named_train_can_be_a_class():
    write_classes(Path("data"), {"train": (0, 0, 0), "truck": (9, 9, 9)})

    assert load_evaluation_split("data").class_names == ("train", "truck")


def test_class_named_train_with_subdirectory_is_ambiguous():
    write_classes(Path("data"), {"train": (0, 0, 0), "truck": (9, 9, 9)})
    write_classes(Path("data/train"), {"2020": (0, 0, 0)})

    with pytest.raises(InputError, match="a split or a class"):
        load_evaluation_split("data")


def test_hidden_and_non_image_files_are_ignored():
    root = write_classes(Path("data"), CLASS_COLORS, count=2)
    write_classes(root, {".ipynb_checkpoints": (0, 0, 0), "__MACOSX": (0, 0, 0)})
    for name in (".DS_Store", "red/._a.jpg", "red/notes.txt", "README.txt"):
        (root / name).write_text("x")
    Image.new("RGB", (8, 8)).save(root / "red/B.JPG")

    image_set = load_evaluation_split(root)

    assert image_set.class_names == tuple(CLASS_COLORS)
    assert len(image_set.read(PreprocessConfig((3, 8, 8)))) == 7


def test_link_to_parent_directory_is_rejected(tmp_path):
    root = write_classes(tmp_path / "data", CLASS_COLORS)
    (root / "red/cycle").symlink_to(root)

    with pytest.raises(InputError, match="cycle is a link"):
        load_evaluation_split(root)


@pytest.mark.parametrize("file_name", ["page.npz", "page.parquet"])
def test_corrupt_container_is_rejected(file_name):
    Path(file_name).write_text("<html>")

    with pytest.raises(InputError, match="not a whole"):
        load_evaluation_split(file_name)


def test_npz_with_pickled_objects_is_rejected():
    np.savez("data.npz", images=np.array([{}], dtype=object), labels=[0])

    with pytest.raises(InputError, match="not a whole"):
        load_evaluation_split("data.npz")


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variant_gives_same_samples(image_files, variant):
    Path("data/Labels.CSV").write_text(TABLE_VARIANTS[variant], encoding="utf-8", newline="")

    assert read_samples("data") == get_expected_samples()
    assert read_samples("data/Labels.CSV") == get_expected_samples()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("03.png,ant", "03.png,", "Line 5"),
        ("03.png,ant", "03.png,ant,bee", "Line 5"),
        ("03.png", "gone.png", r"not beside it: gone.png \(line 5\)"),
        ("03.png,ant", "02.png,bee", "two labels"),
        ("03.png,ant", "03.png,Ant", "'ant' and 'Ant'"),
        ("03.png,ant", "03.png,ant.", "one spelling"),
        ("ant", "fourmi\udce9", "UTF-8"),
    ],
)
def test_invalid_table_is_rejected_with_cause(image_files, old, new, message):
    Path("data/labels.csv").write_text(TABLE_TEXT.replace(old, new), encoding="utf-8", errors="surrogateescape")

    with pytest.raises(InputError, match=message):
        load_evaluation_split("data")


@pytest.mark.parametrize("data", ["data", "data/all.csv"])
def test_splits_come_from_table_names_or_split_column(image_files, data):
    header, *lines = TABLE_TEXT.splitlines()
    Path("data/trainLabels.csv").write_text("\n".join([header, *lines[::2]]))
    Path("data/val.csv").write_text("\n".join([header, *lines[1::2]]))
    Path("data/test.csv").write_text("filename\n00.png")  # unlabelled, as in a competition
    Path("data/sample_submission.csv").write_text("id,label\n00.png,cat")
    lines_with_split = [f"{line},{'Test' if index % 2 else 'train'}" for index, line in enumerate(lines)]
    Path("data/all.csv").write_text("\n".join([f"{header},split", *lines_with_split]))

    assert read_samples(data) == get_expected_samples(range(1, IMAGE_COUNT, 2))
    assert read_samples(data, "train") == get_expected_samples(range(0, IMAGE_COUNT, 2))


@pytest.mark.parametrize(
    ("rows", "message"), [("ant/0.png,bee\nbee/0.png,ant", "another class's directory"), ("0.png,ant", "several")]
)
def test_table_that_conflicts_with_class_directories_is_rejected(rows, message):
    write_image("data/ant/0.png", 0)
    write_image("data/bee/0.png", 1)
    Path("data/labels.csv").write_text(f"filename,label\n{rows}")

    with pytest.raises(InputError, match=message):
        load_evaluation_split("data")


@pytest.mark.parametrize("prefix", ["", "train/"])
def test_table_resolves_file_names_only_in_its_split(prefix):
    write_image("data/train/0.png", 0)
    write_image("data/test/0.png", 1)
    write_image("data/test/1.png", 2)

    Path("data/train.csv").write_text(f"filename,label\n{prefix}0.png,ant")
    assert read_samples("data") == get_expected_samples([0])

    Path("data/train.csv").write_text(f"filename,label\n{prefix}1.png,ant")
    with pytest.raises(InputError, match="not beside it"):
        load_evaluation_split("data")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_cifar10_batches_are_read(protocol):
    flat_images = IMAGES.transpose(0, 3, 1, 2).reshape(IMAGE_COUNT, -1)
    file_names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    for batch_index, file_name in enumerate(file_names):
        batch_slice = slice(6 * batch_index, 6 * batch_index + 6)
        content = {b"data": flat_images[batch_slice], b"labels": LABELS[batch_slice]}
        write_pickle(f"data/cifar-10-batches-py/{file_name}", content, protocol)
    write_pickle("data/cifar-10-batches-py/batches.meta", {"label_names": CLASS_NAMES})

    assert read_samples("data", "train") == get_expected_samples(range(30))
    assert read_samples("data") == get_expected_samples(range(30, 36))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_cifar100_uses_fine_labels(protocol):
    flat_images = IMAGES.transpose(0, 3, 1, 2).reshape(IMAGE_COUNT, -1)
    content = {"data": flat_images, "fine_labels": LABELS, "coarse_labels": [0] * IMAGE_COUNT}
    write_pickle("data/test", content, protocol)
    write_pickle("data/meta", {"fine_label_names": CLASS_NAMES, "coarse_label_names": ["animal"]})

    assert read_samples("data") == get_expected_samples()


def test_python_2_pickle_is_read():
    pixels = IMAGES[0].transpose(2, 0, 1).tobytes()
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x01M\x00\x0c\x86"
    array += b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNtb\x89T\x00\x0c\x00\x00" + pixels + b"tb"
    write_pickle("data/batches.meta", {"label_names": CLASS_NAMES})
    Path("data/test_batch").write_bytes(b"\x80\x02}(U\x04data" + array + b"U\x06labels]K\x00au.")

    assert read_samples("data") == get_expected_samples([0])


@pytest.mark.parametrize("directory", ["cifar", "mini"])
@pytest.mark.parametrize(
    "payload", [MakesDirectoryOnLoad(), np.array([MakesDirectoryOnLoad()], dtype=object)], ids=["object", "array"]
)
def test_pickled_code_is_rejected_without_running(payload, directory):
    write_pickle("cifar/meta", {"fine_label_names": CLASS_NAMES})
    write_pickle("cifar/test", {"data": payload, "fine_labels": [0]})
    write_pickle("mini/mini-imagenet-cache-test.pkl", {"image_data": payload})

    with pytest.raises(InputError, match="not a whole pickle of plain arrays"):
        load_evaluation_split(directory)

    assert not Path("executed").exists()


def test_idx_files_are_read_with_or_without_gzip():
    gray_images = IMAGES[..., 0]
    write_idx("t10k-images-idx3-ubyte", gray_images)
    write_idx("t10k-images-idx3-ubyte.gz", gray_images)
    write_idx("t10k-labels-idx1-ubyte.gz", np.array(LABELS, np.uint8))
    expected_samples = [(image.tobytes(), label) for image, label in zip(gray_images, LABELS, strict=True)]

    assert read_samples("MNIST", channel_count=1) == expected_samples


@pytest.mark.parametrize(("image_count", "message"), [(37, "not a whole IDX"), (2**30, "more than 16 GiB")])
def test_idx_header_with_wrong_image_count_is_rejected(image_count, message):
    write_idx("train-labels.idx1-ubyte", np.array(LABELS, np.uint8))
    write_idx("train-images.idx3-ubyte", IMAGES[..., 0], header_shape=(image_count, 32, 32))

    with pytest.raises(InputError, match=message):
        load_evaluation_split("MNIST", "train")


@pytest.mark.parametrize("split", ["train", "test", "all"])
@pytest.mark.parametrize("layout", ["flat", "nested", "caches"])
def test_mini_imagenet_is_pooled_equally_in_every_layout(mini_imagenet, layout, split):
    assert read_samples(mini_imagenet / layout, split) == read_samples(mini_imagenet / "directories", split)


def test_pooled_splits_are_stratified_and_disjoint(mini_imagenet):
    training_images, load_test_images = load_training_split(mini_imagenet / "directories")
    test_images = load_test_images()

    assert training_images.labels.bincount().tolist() == [10] * 3
    assert test_images.labels.bincount().tolist() == [2] * 3
    assert set(training_images.get_names()).isdisjoint(test_images.get_names())


def test_reports_state_that_splits_were_pooled(mini_imagenet):
    model = askvit.train(data=mini_imagenet / "flat", out="run", epochs=1, switches=TINY_SWITCHES)

    result = askvit.evaluate(model, mini_imagenet / "caches", eps=0)

    assert result.image_count == 6
    assert "were pooled" in " ".join(result.notes)
    assert "were pooled" in Path("run/training.html").read_text()


def test_disjoint_splits_without_wordnet_ids_are_not_pooled():
    write_image("data/train/ant/0.png", 0)
    write_image("data/test/ants/0.png", 1)

    assert load_evaluation_split("data").class_names == ("ants",)


def test_dataset_name_downloads_only_requested_split(hub_requests):
    assert read_samples("cifar10") == get_expected_samples()
    assert hub_requests == [("uoft-cs/cifar10", "dataset", "*/test-*.parquet")]


def test_incomplete_download_is_rejected(hub_requests):
    with pytest.raises(InputError, match=r"only a part.*pass its directory as data"):
        load_training_split("cifar10")


def test_dataset_name_is_not_resolved_to_path():
    assert resolve_data_path("cifar10") == "cifar10"


def test_local_directory_takes_precedence_over_dataset_name(hub_requests):
    shutil.move("cache", "cifar10")

    assert read_samples("cifar10") == get_expected_samples()
    assert hub_requests == []


def test_studies_read_hub_mini_imagenet_at_84_pixels(monkeypatch):
    photos = [np.zeros((*shape, 3), np.uint8) for shape in ((120, 90), (100, 200))]
    write_parquet(make_parent("cache/data/test-00000-of-00001.parquet"), photos, [0, 1], WORDNET_IDS[:2])
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *arguments, **keywords: "cache")

    image_set = load_evaluation_split(describe_dataset("mini-imagenet", None).location)

    assert set(image_set.sample_shapes()) == {(3, 84, 84)}
