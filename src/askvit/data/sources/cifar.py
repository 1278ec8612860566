"""The Python batches of CIFAR-10 and CIFAR-100."""

from functools import partial

from askvit.data.inventory import Directory
from askvit.data.pickles import load_cifar_batches
from askvit.data.reading import DataOptions, Reading, Splits
from askvit.data.sources.containers import find_container_files


def read(root: Directory, options: DataOptions) -> Reading | None:
    files = find_container_files(
        root, lambda file: file.name in ("data_batch_1", "test_batch", "meta", "train", "test")
    )
    names = {file.name for file in files}
    if {"data_batch_1", "test_batch"} & names:
        batch_names = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
        metadata_name = "batches.meta"
    elif "meta" in names and {"train", "test"} & names:
        batch_names = {"train": ["train"], "test": ["test"]}
        metadata_name = "meta"
    else:
        return None
    path = files[0].parent
    splits: Splits = {}
    for split, split_names in batch_names.items():
        batches = [path / name for name in split_names]
        splits[split] = partial(load_cifar_batches, f"{path} ({split} split)", batches, path / metadata_name)
    return Reading("CIFAR batches", splits, files)
