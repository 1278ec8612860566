"""Recognizes the names of splits in directory names, file names and table cells."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

ALL = "all"  # the only split of data that defines none
UNLABELLED = "unlabelled"
STANDARD_SPLITS = ("train", "validation", "test")

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_SPLIT_WORDS = {
    **SPLIT_NAMES,
    **dict.fromkeys(("trainval", "trn", "entrenamiento", "treino", "训练集"), "train"),
    **dict.fromkeys(("validate", "validating", "dev", "validacion", "验证集"), "validation"),
    **dict.fromkeys(("tests", "tst", "eval", "evaluation", "holdout", "heldout", "prueba", "teste", "测试集"), "test"),
    **dict.fromkeys(("unlabeled", "unlabelled", "pred", "predict", "prediction", "inference"), UNLABELLED),
}
_FILLER = "sets?|data|dataset|images?|imgs?|split|dir|folder|files|list|labels?|samples|seg"
_COMPOUND_WORD = re.compile(f"({'|'.join(_SPLIT_WORDS)})({_FILLER})")


def split_words(name: str) -> list[str]:
    """Return the lowercase words of `name`, without digits: "trainLabels2" gives ["train", "labels"]."""
    spaced_name = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words: list[str] = []
    for word in re.findall(r"t10k|[^\W\d_]+", re.sub(r"(hold|held)[ _-]out", r"\1out", spaced_name)):
        compound = _COMPOUND_WORD.fullmatch(word)
        words += compound.groups() if compound else [word]
    return words


@lru_cache(4096)
def infer_split(name: str) -> str | None:
    """Return the split that a word of `name` refers to, or None if there is none or more than one."""
    splits = {_SPLIT_WORDS[word] for word in split_words(name) if word in _SPLIT_WORDS}
    if splits == {"train", "validation"}:
        return "train"
    return splits.pop() if len(splits) == 1 else None


@lru_cache(4096)
def is_split_name(name: str) -> bool:
    """Return whether `name` names a split and nothing else: "training_set" does, "bullet_train" does not."""
    other_words = [word for word in split_words(name) if word not in _SPLIT_WORDS]
    return infer_split(name) is not None and all(re.fullmatch(_FILLER, word) for word in other_words)


def assign_splits(names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to a distinct split.

    Of several names for one split, the plain one ("test", not "test_hard") gets it. All others are their own split.
    """
    assignment = {name: name for name in names}
    names_by_split = defaultdict(list)
    for name in assignment:
        names_by_split[infer_split(name)].append(name)
    for split, candidates in names_by_split.items():
        if len(candidates) > 1:
            candidates = [name for name in candidates if name.lower() in SPLIT_NAMES]
        if split and len(candidates) == 1:
            assignment[candidates[0]] = split
    return assignment
