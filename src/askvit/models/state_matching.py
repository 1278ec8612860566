"""Finds the state dict in a checkpoint that fits a network, whatever its key or prefix."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from askvit.errors import InputError, format_items, format_option
from askvit.models.architectures.network import Network
from askvit.models.weights import StateDict

logger = logging.getLogger(__name__)

TOP_LEVEL = "(top level)"
EMA_PATTERN = re.compile(r"(?<![a-zA-Z])ema|Ema|EMA")
NORMALIZATION_PATTERN = re.compile(r"(^|\.)(mean|std|mu|sigma)$")
LOSS_PATTERN = re.compile(r"(criterion|loss)\w*\.")


@dataclass(frozen=True)
class Candidate:
    """The tensors of one checkpoint entry that have one key prefix, compared with a network's state."""

    entry_name: str
    prefix: str
    state: StateDict  # under the network's keys
    mismatches: dict[str, list[str]]  # the keys for each kind of mismatch; empty if the state fits
    unused_keys: tuple[str, ...] = ()  # of the entry's other tensors, which may be layers that the network lacks

    @property
    def name(self) -> str:
        return f"{self.entry_name}.{self.prefix}".strip(".") or TOP_LEVEL

    def count_mismatches(self) -> int:
        return sum(map(len, self.mismatches.values()))


def load_matching_state(
    network: nn.Module, entries: dict[str, StateDict], path: Path, weights_key: str | None = None
) -> tuple[str, ...]:
    """Load the entry that fits `network` completely, since a partly random model gives a plausible wrong result.

    Args:
        entries: The result of `read_checkpoint(path)`.
        weights_key: The dotted key path or key prefix to load. By default EMA weights are preferred, as in timm.

    Returns:
        A note that names the entry, unless the file is a plain state dict.

    Raises:
        InputError: If no entry fits, or several fit and `weights_key` does not select one.
    """
    network_state = network.state_dict()
    candidates = [
        candidate
        for entry_name, entry in entries.items()
        for candidate in _find_candidates(network, network_state, entry_name, entry)
    ]
    fitting = [candidate for candidate in candidates if not candidate.mismatches]
    fitting = [_find_unused_keys(candidate, fitting, entries[candidate.entry_name]) for candidate in fitting]
    eligible = _filter_by_key(fitting, weights_key)
    if not eligible:
        raise InputError(_describe_mismatch(path, _filter_by_key(candidates, weights_key), fitting, weights_key))
    selected = _select_candidate(eligible, path)
    if selected.unused_keys and selected.name != weights_key:
        raise InputError(
            f"{path} has weights that fit this model under {selected.name}, but also tensors that the model lacks: "
            f"{format_items(selected.unused_keys, 3)}. Add them to the model, or ignore them with "
            f"{format_option('weights_key', selected.name)}."
        )
    network.load_state_dict(network_state | selected.state)

    if selected.name == TOP_LEVEL and len(fitting) == 1:
        return ()
    note = f"The weights are the entry {selected.name} of {path.name}."
    if other_names := [candidate.name for candidate in fitting if candidate is not selected]:
        note += f" {format_option('weights_key')} selects another that fits the model: {format_items(other_names)}."
    logger.info(note)
    return (note,)


def infer_num_classes(entries: dict[str, StateDict], classifier_name: str, weights_key: str | None) -> int | None:
    """Return the output count of the layer `classifier_name` in a checkpoint, or None if it is absent or ambiguous."""
    depths_and_counts = [
        (key.count("."), len(value))
        for entry_name, entry in entries.items()
        for key, value in entry.items()
        if f".{key}".endswith(f".{classifier_name}.weight")
        and value.ndim > 1
        and _is_under_key(f"{entry_name}.{key}".lstrip("."), weights_key)
    ]
    # A deeper layer of the same name is part of a block.
    counts = {count for depth, count in depths_and_counts if depth == min(depths_and_counts)[0]}
    return counts.pop() if len(counts) == 1 else None


def _find_candidates(
    network: nn.Module, network_state: StateDict, entry_name: str, entry: StateDict
) -> Iterator[Candidate]:
    """Yield the best alignment with the network for each key prefix in `entry` that has enough tensors under it."""
    layer_keys = [key for key in network_state if not NORMALIZATION_PATTERN.search(key)]
    first_key = next(iter(layer_keys), "")
    network_prefixes = [
        prefix for prefix in _list_prefixes(first_key) if all(key.startswith(prefix) for key in layer_keys)
    ]
    prefix_counts = Counter(prefix for key in entry for prefix in _list_prefixes(key))
    prefixes = {prefix for prefix, count in prefix_counts.items() if not prefix or count >= len(network_state) / 4}
    prefixes |= {key.removesuffix(first_key) for key in entry if key.endswith(first_key)}  # these need no final dot

    fitting_prefixes: list[str] = []
    for prefix in sorted(prefixes):
        if prefix.startswith(tuple(fitting_prefixes)):  # the same tensors would fit again
            continue
        group = {key.removeprefix(prefix): value for key, value in entry.items() if key.startswith(prefix)}
        alignments = []
        for network_prefix in network_prefixes:
            state = _rename_keys(network, network_state, group, network_prefix)
            # A wrapper's input normalization lies outside `network_prefix`, and keeps the values that its code sets.
            required_state = {key: value for key, value in network_state.items() if key.startswith(network_prefix)}
            alignments.append(Candidate(entry_name, prefix, state, _find_mismatches(required_state, state)))
        best_alignment = min(alignments, key=Candidate.count_mismatches)
        if not best_alignment.mismatches:
            fitting_prefixes.append(prefix)
        yield best_alignment


def _list_prefixes(key: str) -> list[str]:
    """Return "", "a." and "a.b." for "a.b.c"."""
    return ["", *(key[: match.end()] for match in re.finditer(r"\.", key))]


def _rename_keys(network: nn.Module, network_state: StateDict, group: StateDict, network_prefix: str) -> StateDict:
    """`torch.compile` inserts `_orig_mod.` wherever it wraps a submodule, so that part is ignored on both sides."""
    network_keys = {key.replace("_orig_mod.", ""): key for key in network_state}
    state = {}
    for key, value in group.items():
        plain_key = (network_prefix + key).replace("_orig_mod.", "")
        if plain_key in network_keys or not _is_training_state(key, value):
            state[network_keys.get(plain_key, plain_key)] = value
    if isinstance(network, Network) and state.keys() != network_state.keys():
        return network.convert_state_dict(state)
    return state


def _is_training_state(key: str, value: Tensor) -> bool:
    """Whether a tensor is a step counter or belongs to the loss function, so that predictions cannot depend on it."""
    is_counter = isinstance(value, Tensor) and value.ndim == 0 and not value.is_floating_point()
    return is_counter or LOSS_PATTERN.match(key) is not None


def _find_mismatches(network_state: StateDict, state: StateDict) -> dict[str, list[str]]:
    tensors = {key: value for key, value in network_state.items() if isinstance(value, Tensor)}
    mismatches = {
        "missing": [key for key in tensors if key not in state and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in state if key not in network_state],
        "of another shape": [key for key in tensors if key in state and state[key].shape != tensors[key].shape],
    }
    return {kind: keys for kind, keys in mismatches.items() if keys}


def _find_unused_keys(candidate: Candidate, fitting: list[Candidate], entry: StateDict) -> Candidate:
    used_prefixes = tuple(other.prefix for other in fitting if other.entry_name == candidate.entry_name)
    unused_keys = [
        key for key, value in entry.items() if not key.startswith(used_prefixes) and not _is_training_state(key, value)
    ]
    return replace(candidate, unused_keys=tuple(unused_keys))


def _is_under_key(name: str, weights_key: str | None) -> bool:
    """Whether the dotted `name` contains `weights_key` as whole components."""
    return weights_key is None or f".{weights_key}." in f".{name}."


def _filter_by_key(candidates: list[Candidate], weights_key: str | None) -> list[Candidate]:
    exact_matches = [candidate for candidate in candidates if candidate.name == weights_key]
    return exact_matches or [candidate for candidate in candidates if _is_under_key(candidate.name, weights_key)]


def _select_candidate(candidates: list[Candidate], path: Path) -> Candidate:
    # Mentions are counted because an entry "ema" may hold both "ema_model." and "online_model.".
    ema_counts = [len(EMA_PATTERN.findall(candidate.name)) for candidate in candidates]
    preferred = [candidate for candidate, count in zip(candidates, ema_counts, strict=True) if count == max(ema_counts)]
    first, *others = preferred
    if all(_are_states_equal(first.state, other.state) for other in others):
        return first
    names = [candidate.name for candidate in candidates]
    raise InputError(
        f"{path} has several entries that fit this model: {format_items(names)}. Select one with "
        f"{format_option('weights_key')}."
    )


def _are_states_equal(first: StateDict, second: StateDict) -> bool:
    return first.keys() == second.keys() and all(torch.equal(value, second[key]) for key, value in first.items())


def _describe_mismatch(
    path: Path, candidates: list[Candidate], fitting: list[Candidate], weights_key: str | None
) -> str:
    fitting_names = format_items([candidate.name for candidate in fitting]) or "none"
    if not candidates:
        return (
            f"{path} has no entry {weights_key!r} for {format_option('weights_key')}. Entries that fit this model: "
            f"{fitting_names}."
        )
    nearest = min(candidates, key=lambda candidate: (-_count_shared_keys(candidate), candidate.count_mismatches()))
    source = path if nearest.name == TOP_LEVEL else f"The entry {nearest.name} of {path}"
    details = "; ".join(f"{kind}: {format_items(keys, 3)}" for kind, keys in nearest.mismatches.items())
    return f"{source} does not fit this model. Check its name and switches. Weights {details}."


def _count_shared_keys(candidate: Candidate) -> int:
    return len(candidate.state) - len(candidate.mismatches.get("unexpected", ()))
