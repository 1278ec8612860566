"""ImageNet's classes, identified by their WordNet ids. The lists are those that timm ships."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files

from timm.data import ImageNetInfo

SUBSETS = {"ImageNet-A": "imagenet_a", "ImageNet-R": "imagenet_r", "mini-ImageNet": "mini_imagenet"}
BACKGROUND = "background"
MIN_MATCHING_NAMES = 800  # lists of ImageNet's classes in words differ in some of them
_CARDIGAN_CORGI = "n02113186"
# How class lists tell apart the classes whose first term is the same.
_DISAMBIGUATED_NAMES = {
    "n02012849": ("crane bird", "crane1", "crane 1"),
    "n03126707": ("crane2", "crane 2", "crane machine", "construction crane"),
    "n03710637": ("maillot1", "maillot 1"),
    "n03710721": ("maillot2", "maillot 2", "tank suit"),
    _CARDIGAN_CORGI: ("cardigan welsh corgi",),
}


def are_wordnet_ids(names: Sequence[str] | None) -> bool:
    return bool(names) and all(re.fullmatch(r"n\d{8}", name) for name in names or ())


@cache
def get_imagenet_classes() -> dict[str, str]:
    """Return the 1,000 ids in order, each with its description, such as "tench, Tinca tinca"."""
    return dict(ImageNetInfo().label_descriptions(as_dict=True).items())


@cache
def get_subset_ids(title: str) -> frozenset[str]:
    return frozenset((files("timm.data") / "_info" / f"{SUBSETS[title]}_synsets.txt").read_text().split())


def find_subset_title(names: Iterable[str] | None) -> str | None:
    """Return the title of the subset that has exactly the classes `names`, if there is one."""
    return next((title for title in SUBSETS if set(names or ()) == get_subset_ids(title)), None)


def normalize_words(words: str) -> str:
    """Return `words` in lowercase without punctuation, as directory names and class lists vary in both."""
    return " ".join(re.findall(r"[^\W_]+", words.casefold().replace("'", "")))


@cache
def get_aliases() -> dict[str, set[str]]:
    """Return the ids that each normalized name can mean: a class's id, all its words, or the first of them."""
    aliases = defaultdict(set)
    for class_id, words in get_imagenet_classes().items():
        for alias in (
            class_id,
            words,
            _get_first_term(words),
            f"{class_id} {words}",
            f"{class_id} {_get_first_term(words)}",
        ):
            aliases[normalize_words(alias)].add(class_id)
    for class_id, names in _DISAMBIGUATED_NAMES.items():
        for alias in names:
            aliases[alias].add(class_id)
    return dict(aliases)


def match_ids(names: Sequence[str]) -> dict[str, str]:
    """Return the ImageNet id of each of `names` that means one class.

    "crane", "maillot" and "cardigan" each name two classes. They are matched if another of `names` takes one of them.
    """
    candidates = {name: get_aliases().get(normalize_words(name), set()) for name in names}
    if {"Cardigan", "cardigan"} <= candidates.keys():
        candidates["Cardigan"] = {_CARDIGAN_CORGI}
    taken_ids = {class_id for ids in candidates.values() if len(ids) == 1 for class_id in ids}
    candidates = {name: ids - taken_ids if len(ids) > 1 else ids for name, ids in candidates.items()}
    return {name: min(ids) for name, ids in candidates.items() if len(ids) == 1}


def to_imagenet_ids(names: Sequence[str]) -> tuple[str, ...]:
    """Return ImageNet's ids if `names` are its classes in order, optionally after a background class; else `names`."""
    class_count = len(get_imagenet_classes())
    if len(names) not in (class_count, class_count + 1):
        return tuple(names)
    pairs = zip(names[-class_count:], get_imagenet_classes().items(), strict=True)
    match_count = sum(
        name == class_id or _get_first_term(name) == _get_first_term(words) for name, (class_id, words) in pairs
    )
    if match_count < MIN_MATCHING_NAMES:
        return tuple(names)
    return get_output_names(len(names))


def get_output_names(output_count: int) -> tuple[str, ...]:
    """Return ImageNet's ids. TensorFlow's models, such as the MobileNets, have 1,001 outputs with background first."""
    return (BACKGROUND, *get_imagenet_classes())[-output_count:]


def _get_first_term(words: str) -> str:
    return normalize_words(words.split(",")[0])
