"""Real-world directory layouts and tables are read with their true labels and splits, or refused with the cause."""

import json
import logging
import os
import unicodedata
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import CLASS_COLORS, TINY_SWITCHES, encode_png, write_classes
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import askvit
from askvit import InputError
from askvit.data.splits import find_splits, load_evaluation_split, load_training_split
from askvit.errors import use_flag_names

LABELS = {"0": "cat", "1": "dog", "2": "cat", "3": "dog"}
UNSPLIT = {"all": LABELS}
SPLIT = {"train": {"0": "cat", "1": "dog"}, "test": {"2": "cat", "3": "dog"}}
FLAT = "images/{id}.png"
NESTED = "{split}/{label}/{id}.png"
IMAGE_BYTES = encode_png(np.zeros((4, 4, 3), np.uint8))


def format_rows(template):
    return [
        template.format(id=image_id, label=label, split=split, index=int(label == "dog"), other=int(label == "cat"))
        for split, labels in SPLIT.items()
        for image_id, label in labels.items()
    ]


def make_table(header, template, rows=slice(None)):
    return "\n".join([header, *format_rows(template)[rows]]).lstrip()


def write_data(template, files=None):
    """Write an empty image file for each row, and `files`, a dict of text by path, under data/."""
    for name, text in (dict.fromkeys(format_rows(template), "") | (files or {})).items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(text, encoding="utf-8")


def read_labels(data="data", **options):
    """Return each split's class names by the last character of each file's stem, which is its id."""
    splits = {}
    for split, load in find_splits(data, options).items():
        images = load()
        names = [images.class_names[label] for label in images.labels]
        splits[split] = {Path(path).stem[-1]: name for path, name in zip(images.get_names(), names, strict=True)}
    return splits


def make_label_studio_task(image_id, label):
    result = {"from_name": "choice", "type": "choices", "value": {"choices": [label]}}
    data = {"image": f"/data/upload/1/0a1b2c3d-{image_id}.png"}
    return {"id": 9 - int(image_id), "data": data, "annotations": [{"result": [result]}]}


TRAIN = slice(2)
TEST = slice(2, 4)
JSON_LINE = '{{"file_name": "{id}.png", "label": "{label}"}}'
READABLE = {
    "kaggle sets": ("{split}ing_set/{label}/{id}.png", {}, SPLIT),
    "nested twice": ("{split}_set/{split}_set/{label}/{id}.png", {"seg_pred/seg_pred/9.png": ""}, SPLIT),
    "prefixed splits": ("archive/pets_{split}/{label}/{id}.png", {"preview.png": ""}, SPLIT),
    "splits inside classes": ("{label}/{split}/{id}.png", {}, SPLIT),
    "images inside splits": ("{split}/images/{label}/{id}.png", {}, SPLIT),
    "submission": (NESTED, {"submission.csv": "filename,label\n2.png,dog\n3.png,dog"}, SPLIT),
    "class lists and credits": (
        "{label}/{id}.png",
        {"classes.csv": "id,label\n0,cat\n1,dog", "credits.csv": make_table("file,author", "{id}.png,Ann")},
        UNSPLIT,
    ),
    "class map beside numbered files": ("{label}/{id}.png", {"labels.txt": "0 animal"}, UNSPLIT),
    "training log": ("{label}/{id}.png", {"train_log.csv": "epoch,loss\n1,0.5\n2,0.5\n3,0.4"}, UNSPLIT),
    "indices beside class directories": (
        "{label}/{id}.png",
        {"list.txt": make_table("", "{label}/{id}.png {index}")},
        UNSPLIT,
    ),
    "hugging face": (
        "{split}/{id}.png",
        {
            "train/metadata.jsonl": make_table("", JSON_LINE, TRAIN),
            "test/metadata.jsonl": make_table("", JSON_LINE, TEST),
        },
        SPLIT,
    ),
    "hugging face captions": (
        NESTED,
        {"metadata.csv": make_table("file_name,text", NESTED + ",a photo of a {label}")},
        SPLIT,
    ),
    "split paths": (
        "{split}/{id}.png",
        {"metadata.csv": make_table("file_name,label", "{split}/{id}.png,{label}")},
        SPLIT,
    ),
    "table named after both splits": (
        FLAT,
        {"train_test_split.csv": make_table("filename,label,split", "{id}.png,{label},{split}")},
        SPLIT,
    ),
    **{
        f"column {name}": (FLAT, {"labels.csv": make_table(f"file,label,{name}", "{id}.png,{label},{split}")}, SPLIT)
        for name in ("subset", "partition", "Usage", "data set")
    },
    "split spellings": (
        FLAT,
        {"a.csv": "file,label,split\n0,cat,Train.\n1,dog,training\n2,cat,TEST\n3,dog,test"},
        SPLIT,
    ),
    "split flag": (FLAT, {"a.csv": "file,label,is_train\n0,cat,1\n1,dog,1\n2,cat,0\n3,dog,0"}, SPLIT),
    "separate split table": (
        FLAT,
        {
            "labels.csv": make_table("file,label", "{id}.png,{label}"),
            "splits.csv": make_table("file,split", "{id}.png,{split}"),
        },
        SPLIT,
    ),
    "food-101": (
        "food/images/{label}/{id}.png",
        {
            "food/meta/train.txt": make_table("", "{label}/{id}", TRAIN),
            "food/meta/test.txt": make_table("", "{label}/{id}", TEST),
            "food/meta/train.json": '{"cat": ["cat/0"], "dog": ["dog/1"]}',
            "food/meta/classes.txt": "cat\ndog",
        },
        SPLIT,
    ),
    "test list only": ("{label}/{id}.png", {"test.txt": make_table("", "{label}/{id}.png", TEST)}, SPLIT),
    "cub": (
        "CUB/images/{label}/{id}.png",
        {
            "CUB/images.txt": make_table("", "{id} {label}/{id}.png"),
            "CUB/image_class_labels.txt": make_table("", "{id} {index}"),
            "CUB/classes.txt": "0 cat\n1 dog",
            "CUB/train_test_split.txt": "0 1\n1 1\n2 0\n3 0",
        },
        SPLIT,
    ),
    "roboflow": (
        "{split}/{id}.png",
        {
            "train/_classes.csv": make_table("filename, cat, dog", "{id}.png, {other}, {index}", TRAIN),
            "test/_classes.csv": make_table("filename, cat, dog", "{id}.png, {other}, {index}", TEST),
            "README.roboflow.txt": "Exported via roboflow.com",
        },
        SPLIT,
    ),
    "label studio csv": (
        "upload/1/0a1b2c3d-{id}.png",
        {"export.csv": make_table("annotator,choice,id,image", "1,{label},{index},/data/upload/1/0a1b2c3d-{id}.png")},
        UNSPLIT,
    ),
    "label studio json": (
        FLAT,
        {"project-1.json": json.dumps([make_label_studio_task(*item) for item in LABELS.items()])},
        UNSPLIT,
    ),
    "json object": (FLAT, {"a.json": json.dumps({f"{key}.png": label for key, label in LABELS.items()})}, UNSPLIT),
    "only other column": (FLAT, {"a.csv": make_table("id,breed", "{id},{label}")}, UNSPLIT),
    "row numbers beside file names": (
        FLAT,
        {"a.csv": make_table("id,photo,label", "{other},{id}.png,{label}")},
        UNSPLIT,
    ),
    "stale file column": (
        FLAT,
        {"a.csv": make_table("filename,path,label", "old{id}.png,images/{id}.png,{label}")},
        UNSPLIT,
    ),
    "equivalent label columns": (FLAT, {"a.csv": make_table("file,label,target", "{id}.png,{label},{index}")}, UNSPLIT),
    "headerless with spaces": ("images/my {id}.png", {"a.txt": make_table("", "my {id}.png {label}")}, UNSPLIT),
    "table in each batch": (
        "batch{index}/{id}.png",
        {
            "batch0/labels.csv": "file,label\n0.png,cat\n2.png,cat",
            "batch1/labels.csv": "file,label\n1.png,dog\n3.png,dog",
        },
        UNSPLIT,
    ),
    "test labelled -1": (
        FLAT,
        {
            "train.csv": make_table("file,label", "{id}.png,{label}", TRAIN),
            "test.csv": "file,label\n2.png,-1\n3.png,-1",
        },
        {"train": SPLIT["train"]},
    ),
}


@pytest.mark.parametrize("name", READABLE)
def test_layout_is_read_with_its_labels_and_splits(name):
    template, files, expected = READABLE[name]
    write_data(template, files)

    assert read_labels() == expected


TWO_LABEL_COLUMNS = "file,label,category\n0.png,x,cat\n1.png,x,dog\n2.png,y,cat\n3.png,y,dog"
TWO_FILE_COLUMNS = "file,image,label\n1.png,0.png,cat\n0.png,1.png,dog\n3.png,2.png,cat\n2.png,3.png,dog"
UNKNOWN_COLUMNS = "file,kind,sex\n0.png,cat,f\n1.png,dog,f\n2.png,cat,m\n3.png,dog,m"
GOOD_TABLE = make_table("file,label", "{id}.png,{label}")
AMBIGUOUS = {
    "classes in file names": ("{split}/{label}.{id}.png", {}, {"layout": "file-names"}, SPLIT),
    "oxford pets": ("images/{label}_{id}.png", {}, {"layout": "file-names"}, UNSPLIT),
    "two label columns": (FLAT, {"a.csv": TWO_LABEL_COLUMNS}, {"label_column": "category"}, UNSPLIT),
    "two file columns": (FLAT, {"a.csv": TWO_FILE_COLUMNS}, {"file_column": "image"}, UNSPLIT),
    "unknown columns": (FLAT, {"a.csv": UNKNOWN_COLUMNS}, {"label_column": "kind"}, UNSPLIT),
    "table or directories": (
        "{label}/{id}.png",
        {"a.csv": "file,sex\n0.png,f\n1.png,f\n2.png,m\n3.png,m"},
        {"layout": "class-directories"},
        UNSPLIT,
    ),
    "partial table": (
        "{label}/{id}.png",
        {"out.csv": "file,label\n0.png,cat"},
        {"layout": "class-directories"},
        UNSPLIT,
    ),
    "two tables": (FLAT, {"a.csv": GOOD_TABLE, "b.csv": "file,label\n0.png,dog"}, {"table": "a.csv"}, UNSPLIT),
    "numeric partition": (
        FLAT,
        {"a.csv": make_table("file,label,partition", "{id}.png,{label},{index}")},
        {"split_column": "none"},
        UNSPLIT,
    ),
    "two levels": ("{label}/{split}x/{id}.png", {}, {"layout": "class-directories"}, UNSPLIT),
    "unreadable split file": ("{label}/{id}.png", {"splits.mat": ""}, {"layout": "class-directories"}, UNSPLIT),
    "labels without file names": (
        "{label}/{id}.png",
        {"labels.csv": "key,kind\n" + "k,x\nl,y\n" * 3},
        {"layout": "class-directories"},
        UNSPLIT,
    ),
    "label beside each image": (
        "{label}/{id}.png",
        {"cat/0.json": '{"label": "indoor"}'},
        {"layout": "class-directories"},
        UNSPLIT,
    ),
    "corrupt workbook": ("{label}/{id}.png", {"labels.xlsx": "?"}, {"layout": "class-directories"}, UNSPLIT),
    "container beside images": ("{label}/{id}.png", {"train.npz": ""}, {"layout": "class-directories"}, UNSPLIT),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_ambiguous_layout_is_refused_with_the_deciding_option(name):
    template, files, options, _ = AMBIGUOUS[name]
    write_data(template, files)

    with use_flag_names(), pytest.raises(InputError, match="--" + next(iter(options)).replace("_", "-")):
        read_labels()


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_option_decides_ambiguous_layout(name):
    template, files, options, expected = AMBIGUOUS[name]
    write_data(template, files)

    assert read_labels(**options) == expected


def test_tiny_imagenet_combines_class_directories_and_annotations():
    files = {
        "train/cat/images/a0.png": "",
        "train/dog/images/a1.png": "",
        "train/cat/cat_boxes.txt": "a0.png\t0\t1\t60\t63",
        "val/images/a2.png": "",
        "val/images/a3.png": "",
        "val/val_annotations.txt": "a2.png\tcat\t0\t1\t60\t63\na3.png\tdog\t0\t2\t60\t63",
        "wnids.txt": "cat\ndog",
    }
    write_data("test/images/b{id}.png", files)

    assert read_labels() == {"train": SPLIT["train"], "validation": SPLIT["test"]}


def test_workbook_sheets_are_splits():
    write_data(FLAT)
    workbook = openpyxl.Workbook()
    for split, labels in SPLIT.items():
        sheet = workbook.create_sheet(split)
        for row in [["Labels of 2026"], [], ["ID", "Label"], *([int(key), label] for key, label in labels.items())]:
            sheet.append(row)
    workbook.save("data/labels.xlsx")

    assert read_labels() == SPLIT


def test_train_directory_with_classes_in_its_file_names_is_not_a_class():
    write_data("train/{label}.{id}.png", {"other/cat.8.png": "", "other/dog.9.png": ""})

    with pytest.raises(InputError, match="a split or a class"):
        load_evaluation_split("data")


def test_oxford_pets_lists_are_read_with_a_label_column():
    files = {f"annotations/trimaps/{name}.png": "" for name in format_rows("a{id}")}
    files["annotations/list.txt"] = make_table("#Image CLASS SPECIES", "a{id} {label} 1")
    files["annotations/trainval.txt"] = make_table("", "a{id} {label} 1", TRAIN)
    files["annotations/test.txt"] = make_table("", "a{id} {label} 1", TEST)
    write_data("images/a{id}.jpg", files)

    assert read_labels(label_column="2") == SPLIT
    assert load_evaluation_split("data", None, {"label_column": "2"}).get_names()[0].endswith("a2.jpg")


def test_extra_split_directory_keeps_its_name():
    write_data(NESTED, {"test_hard/cat/9.png": ""})

    assert read_labels() == SPLIT | {"test_hard": {"9": "cat"}}


@pytest.mark.parametrize(
    "names", [("train", "truck"), ("valid", "invalid"), ("a", "b", "c", "bullet_train", "test_tube")]
)
def test_classes_that_are_named_like_splits_stay_classes(names):
    write_data(f"{names[0]}/0.png", {f"{name}/0.png": "" for name in names})

    assert load_evaluation_split("data").class_names == tuple(sorted(names))


def test_current_directory_is_read(monkeypatch):
    write_data(FLAT, {"a.csv": make_table("file,label", "images/{id}.png,{label}")})
    monkeypatch.chdir("data")

    assert read_labels(".") == read_labels("a.csv") == UNSPLIT


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", '"1,000"', "5", "5.000"], ("1", "1,000", "5", "5.000")),
        (["1", "1.0", "0.00", "0"], ("0", "1")),
        (["-1", "1", "1", "-1"], ("-1", "1")),
        (["none", "rust", "Na", "K"], ("K", "Na", "none", "rust")),
    ],
)
def test_label_values_keep_their_meaning(cells, expected):
    write_data(FLAT, {"a.csv": "file,label\n" + "\n".join(f"{row}.png,{cell}" for row, cell in enumerate(cells))})

    assert load_evaluation_split("data").class_names == expected


@pytest.mark.parametrize("value", ["#N/A", "#REF!", "NA", "nan", "NULL", "-1", "?"])
def test_missing_value_is_refused_with_its_line(value):
    write_data(FLAT, {"a.csv": GOOD_TABLE.replace("3.png,dog", f"3.png,{value}")})

    with pytest.raises(InputError, match=r"Line 5 .* has no label"):
        load_evaluation_split("data")


def test_multi_label_row_is_refused():
    write_data(FLAT, {"a.csv": "file,cat,dog\n0.png,1,0\n1.png,0,1\n2.png,1,1"})

    with pytest.raises(InputError, match=r"Line 4 .* several labels: cat, dog"):
        load_evaluation_split("data")


@pytest.mark.parametrize("name", ["Café", "café ", unicodedata.normalize("NFD", "café")])
def test_class_directories_that_differ_in_spelling_are_refused(name):
    write_data("café/{id}.png", {f"{name}/9.png": ""})

    with pytest.raises(InputError, match="one spelling"):
        load_evaluation_split("data")


def test_decomposed_file_names_match_a_composed_table():
    write_data(unicodedata.normalize("NFD", "é/é{id}.png"), {"a.csv": make_table("file,label", "é/é{id}.png,{label}")})

    assert read_labels() == UNSPLIT


def test_dangling_class_link_is_named():
    write_data("{label}/{id}.png")
    Path("data/fox").symlink_to("missing")

    with pytest.raises(InputError, match=r"fox -> missing"):
        load_evaluation_split("data")


def test_column_option_is_refused_without_a_table():
    write_data("{label}/{id}.png")

    with pytest.raises(InputError, match="label_column='breed' does not apply"):
        read_labels(label_column="breed")


def write_parquet_columns(path, **columns):
    Path(path).parent.mkdir(exist_ok=True)
    row_count = len(next(iter(columns.values())))
    pq.write_table(pa.table({"image": [IMAGE_BYTES] * row_count} | columns), path)


def test_parquet_test_split_labelled_minus_one_gives_way_to_validation():
    for split, labels in {"train": [0, 1], "validation": [1, 0, 1], "test": [-1, -1]}.items():
        write_parquet_columns(f"data/{split}-00000-of-00001.parquet", label=labels)

    assert load_evaluation_split("data").labels.tolist() == [1, 0, 1]
    assert load_training_split("data")[1]().labels.tolist() == [1, 0, 1]
    with pytest.raises(InputError, match=r"null or -1.*train, validation with split"):
        load_evaluation_split("data", "test")


def test_parquet_split_column_is_kept():
    write_parquet_columns("data/a.parquet", category=["cat", "dog"] * 2, subset=["train", "train", "test", "test"])

    assert read_labels() == SPLIT


def test_parquet_label_columns_that_disagree_are_refused():
    write_parquet_columns("data/a.parquet", label=[0, 0, 1, 1], target=[0, 1, 0, 1])

    with pytest.raises(InputError, match="label_column"):
        load_evaluation_split("data")
    assert load_evaluation_split("data", None, {"label_column": "target"}).labels.tolist() == [0, 1, 0, 1]


def test_npz_split_array_is_kept():
    np.savez("a.npz", images=np.zeros((3, 4, 4)), labels=[0, 1, 2], split=["train", "test", "train"])

    assert load_evaluation_split("a.npz").labels.tolist() == [1]


def test_npz_arrays_named_after_splits_are_splits():
    np.savez("a.npz", x_train=np.zeros((2, 4, 4)), y_train=[0, 1], x_test=np.zeros((1, 4, 4)), y_test=[1])

    assert [len(load()) for load in find_splits("a.npz").values()] == [2, 1]


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Subset(data, [0, 1, 2]), DataLoader])
def test_target_transform_drops_the_class_names_that_it_reorders(wrap, tmp_path):
    root = write_classes(tmp_path / "data", CLASS_COLORS, count=1)

    data = load_evaluation_split(wrap(ImageFolder(root, ToTensor(), target_transform=[2, 0, 1].__getitem__)))

    assert data.labels.tolist() == [2, 0, 1]
    assert data.class_names is None


def test_target_transform_that_keeps_the_indices_keeps_the_class_names(tmp_path):
    root = write_classes(tmp_path / "data", CLASS_COLORS, count=1)

    assert load_evaluation_split(ImageFolder(root, target_transform=torch.tensor)).class_names == tuple(CLASS_COLORS)


def test_summary_is_logged_and_noted(caplog):
    write_data(NESTED, {"submission.csv": "file,label\n2.png,dog", "preview.png": ""})
    expected = (
        f"Read 2 images from data{os.sep}test. Layout: class directories. Split: test, of test, train. "
        "2 classes: cat (1), dog (1). Image files without a label or a split, which are not used: 1. "
        "Other files that are not used: submission.csv."
    )

    with caplog.at_level(logging.INFO, "askvit"):
        data = load_evaluation_split("data")
        load_evaluation_split(data)

    assert data.notes == (expected,)
    assert caplog.messages == [expected]


def test_run_reuses_its_data_options(tmp_path):
    root = write_classes(tmp_path / "data", CLASS_COLORS, count=5)
    rows = [f"{name}/{index}.png,{index % 2},{name}" for name in CLASS_COLORS for index in range(5)]
    (root / "a.csv").write_text("\n".join(["file,label,category", *rows]))
    askvit.train(data=root, out="run", epochs=1, eps=0, switches=TINY_SWITCHES, label_column="category")

    assert askvit.evaluate("run", eps=0).class_names == list(CLASS_COLORS)
