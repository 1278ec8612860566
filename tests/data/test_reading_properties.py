"""A labelled set, written in any supported layout with any usual spelling, is never read differently."""

import csv
import json
import tempfile
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from askvit import InputError
from askvit.data.splits import find_splits

ORDINARY_CLASSES = ["cat", "dog", "Golden Retriever", "café", "猫", "n01440764", "0", "1", "10", "a,b", "St. Bernard"]
# Names that also mean something else: a split, a column, a missing value, or another class.
CONFUSABLE_CLASSES = ["train", "test", "valid", "images", "label", "id", "file", "NA", "Cat", "1,000", "bullet_train"]
SPLIT_SPELLINGS = [
    ("train", "val", "test"),
    ("Train", "Valid", "Test"),
    ("TRAINING", "VALIDATION", "TESTING"),
    ("training_set", "validation_set", "test_set"),
    ("seg_train", "seg_val", "seg_test"),
    ("trainset", "valset", "testset"),
    ("train2017", "val2017", "test2017"),
    ("train", "dev", "holdout"),
]
SPLIT_SETS = [["all"], ["train", "test"], ["train", "validation"], ["train", "validation", "test"]]
# Shrinking is left out, because it writes files for minutes.
SETTINGS = settings(
    max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
)


@dataclass(frozen=True)
class Sample:
    name: str
    label: str
    split: str
    split_spelling: str  # empty if the set has no splits


@st.composite
def draw_samples(draw, class_names):
    classes = draw(st.lists(st.sampled_from(class_names), min_size=2, max_size=4, unique=True))
    spellings = dict(zip(("train", "validation", "test"), draw(st.sampled_from(SPLIT_SPELLINGS)), strict=True))
    name_template = draw(st.sampled_from(["{}.png", "{:04}.JPG", "img {}.jpeg", "é_{}.v2.png"]))
    samples = []
    for split in draw(st.sampled_from(SPLIT_SETS)):
        for label in classes * 2 + draw(st.lists(st.sampled_from(classes), max_size=3)):
            samples.append(Sample(name_template.format(len(samples)), label, split, spellings.get(split, "")))
    return draw(st.permutations(samples))


def write_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_name(unicodedata.normalize("NFD", path.name)).touch()


def write_table(draw, path, header, rows, is_header_required):
    suffix = draw(st.sampled_from([".csv", ".csv", ".tsv", ".txt", ".xlsx", ".json", ".jsonl", ".parquet"]))
    path = path.with_name(path.name + suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    records = [dict(zip(header, row, strict=True)) for row in rows]
    if is_header_required or draw(st.booleans()):
        rows = [*draw(st.sampled_from([[], [["My labels"], []]])), header, *rows]
    if suffix == ".json":
        path.write_text(json.dumps(records))
    elif suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    elif suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        workbook.save(path)
    else:
        with path.open("w", encoding=draw(st.sampled_from(["utf-8", "utf-8-sig"])), newline="") as file:
            quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
            csv.writer(file, delimiter=draw(st.sampled_from(",;\t|")), quoting=quoting).writerows(rows)


def write_labels(draw, path, samples, references, with_split_column=False):
    header = [draw(st.sampled_from(["filename", "File Name", "image_path", "photo"]))]
    is_one_hot = draw(st.integers(0, 3)) == 0
    if is_one_hot:
        classes = sorted({sample.label for sample in samples})
        header += classes
        rows = [[int(sample.label == name) for name in classes] for sample in samples]
    else:
        header.append(draw(st.sampled_from(["label", "Class", "category", "choice", "breed"])))
        rows = [[sample.label] for sample in samples]
    rows = [[reference, *row] for reference, row in zip(references, rows, strict=True)]
    if with_split_column:
        header.append(draw(st.sampled_from(["split", "Subset", "partition", "usage"])))
        rows = [[*row, sample.split_spelling] for row, sample in zip(rows, samples, strict=True)]
    order = draw(st.permutations(range(len(header))))
    write_table(draw, path, [header[i] for i in order], [[row[i] for i in order] for row in rows], is_one_hot)


def group_by_split(samples):
    spellings = sorted({sample.split_spelling for sample in samples})
    return {spelling: [sample for sample in samples if sample.split_spelling == spelling] for spelling in spellings}


def write_class_directories(draw, root, samples):
    templates = ["{split}/{label}", "{split}/{split}/{label}", "{label}/{split}", "{split}/images/{label}"]
    template = draw(st.sampled_from(templates))
    for sample in samples:
        write_image(root / template.format(split=sample.split_spelling or ".", label=sample.label) / sample.name)


def write_split_column(draw, root, samples):
    for sample in samples:
        write_image(root / "images" / sample.name)
    prefix = draw(st.sampled_from(["", "images/", "./images/", "C:\\old\\images\\"]))
    path = root / draw(st.sampled_from(["labels", "train_test_split", "annotations/data"]))
    if samples[0].split == "all":
        path = root / "labels"
    write_labels(draw, path, samples, [prefix + sample.name for sample in samples], samples[0].split != "all")


def write_split_paths(draw, root, samples):
    references = [f"{sample.split_spelling or 'images'}/{sample.name}" for sample in samples]
    for reference in references:
        write_image(root / reference)
    write_labels(draw, root / "metadata", samples, references)


def write_table_per_split(draw, root, samples):
    is_inside = draw(st.booleans())
    for spelling, group in group_by_split(samples).items():
        for sample in group:
            write_image(root / (spelling if is_inside else "images") / sample.name)
        path = root / spelling / "metadata" if is_inside else root / f"{spelling}_labels"
        write_labels(draw, path, group, [sample.name for sample in group])


def write_split_lists(draw, root, samples):
    (root / "meta").mkdir(parents=True)
    for spelling, group in group_by_split(samples).items():
        for sample in group:
            write_image(root / "images" / sample.label / sample.name)
        lines = [f"{sample.label}/{sample.name}" for sample in group]
        (root / "meta" / f"{spelling or 'files'}.txt").write_text("\n".join(lines), encoding="utf-8")


def write_containers(draw, root, samples):
    """Write parquet or npz files. Their rows have no names, so a split's labels are compared in row order."""
    root.mkdir(exist_ok=True)
    is_npz = samples[0].split != "all" and draw(st.booleans())
    for spelling, group in group_by_split(samples).items():
        labels = [sample.label for sample in group]
        if is_npz:
            np.savez(root / f"{spelling}.npz", images=np.zeros((len(group), 2, 2)), labels=labels)
        else:
            table = pa.table({"image": [b"x"] * len(group), draw(st.sampled_from(["label", "Category"])): labels})
            pq.write_table(table, root / f"{spelling or 'data'}-00000-of-00001.parquet")


WRITERS = [
    write_class_directories,
    write_split_column,
    write_split_paths,
    write_table_per_split,
    write_split_lists,
    write_containers,
]


def write_and_read(draw, writer, samples):
    """Return the (split, file name, label) triples that are read back, and those that were written."""
    with tempfile.TemporaryDirectory() as directory:
        writer(draw, Path(directory, draw(st.sampled_from([".", "archive"]))), samples)
        actual = []
        for split, load in find_splits(directory).items():
            data = load()
            for path, label in zip(data.get_names(), data.labels.tolist(), strict=True):
                actual.append((split, unicodedata.normalize("NFC", Path(path).name), data.class_names[label]))
    expected = [
        (sample.split, f"row {row}" if writer is write_containers else sample.name, sample.label)
        for group in group_by_split(samples).values()
        for row, sample in enumerate(group)
    ]
    return sorted(actual), sorted(expected)


@pytest.mark.parametrize("writer", WRITERS)
@seed(0)
@SETTINGS
@given(samples=draw_samples(ORDINARY_CLASSES), data=st.data())
def test_ordinary_set_reads_back_unchanged(writer, samples, data):
    actual, expected = write_and_read(data.draw, writer, samples)

    assert actual == expected


@pytest.mark.parametrize("writer", WRITERS)
@seed(0)
@SETTINGS
@given(samples=draw_samples(ORDINARY_CLASSES[:2] + CONFUSABLE_CLASSES), data=st.data())
def test_confusable_set_reads_back_unchanged_or_is_refused(writer, samples, data):
    try:
        actual, expected = write_and_read(data.draw, writer, samples)
    except InputError:
        return

    assert actual == expected
