"""mini-ImageNet's usual splits are for few-shot learning, and share no class. A classifier needs others."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

import torch
from torch import Tensor

from askvit.classifiers import wordnet
from askvit.data.dataset import Source, make_named_image_set
from askvit.data.decoding import ImageDecodeError
from askvit.data.reading import Splits
from askvit.data.split_names import ALL, STANDARD_SPLITS

SEED = 0
MAX_CLASSES = 100  # a larger split is not examined, so that evaluating on ImageNet does not load its training split


@dataclass(frozen=True)
class ConcatenatedSource:
    sources: list[Source]
    starts: list[int]

    @property
    def encoded(self) -> bool:
        return self.sources[0].encoded

    def read(self, rows: list[int]) -> Iterator[Tensor | ImageDecodeError]:
        for part, run in groupby(rows, self._find_source):
            yield from self.sources[part].read([row - self.starts[part] for row in run])

    def get_name(self, row: int) -> str:
        part = self._find_source(row)
        return self.sources[part].get_name(row - self.starts[part]) if self.encoded else f"row {row}"

    def _find_source(self, row: int) -> int:
        return bisect_right(self.starts, row) - 1


def pool_disjoint_splits(title: str, splits: Splits) -> Splits:
    """Pool splits of WordNet ids that share no class, and hold out a sixth of each class. Return others unchanged."""
    names = [name for name in sorted(splits) if name in (*STANDARD_SPLITS, ALL)]
    probe_names = [name for name in ("validation", "test") if name in names]
    if len(names) < 2 or not probe_names:
        return splits
    probe = splits[probe_names[0]]()
    if not wordnet.are_wordnet_ids(probe.class_names) or probe.num_classes > MAX_CLASSES:
        return splits
    parts = [splits[name]() for name in names]
    class_names = [name for part in parts for name in part.class_names or [""]]
    if len(set(class_names)) < len(class_names) or not wordnet.are_wordnet_ids(class_names):
        return splits

    starts = [0, *accumulate(int(part.rows.max()) + 1 for part in parts)]
    source = ConcatenatedSource([part.source for part in parts], starts)
    rows = torch.cat([part.rows + start for part, start in zip(parts, starts, strict=False)])
    labels = [name for part in parts for name in map((part.class_names or ()).__getitem__, part.labels.tolist())]
    whole = replace(make_named_image_set(title, source, labels), rows=rows)
    # In order of class and file name, so that every layout gives the same split.
    files = [name.replace("\\", "/").rpartition("/")[2] if source.encoded else "" for name in whole.get_names()]
    whole = whole[torch.tensor(sorted(range(len(whole)), key=lambda row: (labels[row], files[row])))]
    train, test = whole.split_stratified(len(whole) // 6, SEED)
    note = (
        f"The splits of {title} share no class, so its {len(class_names)} classes were pooled and each was split by a "
        f"fixed seed: {len(train):,} images for training and {len(test):,} for testing."
    )
    return {
        "train": lambda: replace(train, title=f"{title} (train split)", notes=(note,)),
        "test": lambda: replace(test, title=f"{title} (test split)", notes=(note,)),
        ALL: lambda: whole,
    }
