"""Finds the copies within one set of images, and how close another image must be to count as a copy of each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from askvit.leakage.descriptors import LUMA_COEFFICIENT_COUNT, UNITS_PER_GRAY_LEVEL, Descriptors, get_fixed_directions

# An image's match radius is the smallest of three fractions:
CONTRAST_FRACTION = 0.5  # of its contrast,
NEIGHBOR_FRACTION = 0.5  # of the distance to its nearest distinct neighbor,
QUANTILE_FRACTION = 0.5  # and of a low quantile of that distance over the whole set.
NEIGHBOR_QUANTILE = 0.05

# Two close images of one size may be copies or two photos of one scene, and their pixels do not tell which. They are
# taken for copies only if few others are as close, the set is diverse, and such pairs rarely differ in their label.
MAX_REENCODING_DISTANCE = 5 * UNITS_PER_GRAY_LEVEL
MAX_COPY_COUNT = 8  # versions of one image, at one size
MIN_DIVERSITY = 0.5  # the median distance from the set's median image, as a fraction of the median contrast
MAX_CONFLICT_FRACTION = 0.1  # of the images in such pairs
MAX_CONFLICT_COUNT = 4  # this many mislabelled copies are tolerated in any set

# Neighbors are searched within the leaves of random projection trees, which takes O(N log N) time.
NEIGHBOR_COUNT = 32
TREE_COUNT = 4
MAX_LEAF_SIZE = 512


@dataclass(frozen=True)
class CopyAnalysis:
    """The result of `find_copies` for N images.

    Attributes:
        groups: (N,) int64. For each image, the lowest index among its copies and itself.
        radii: (N,) float64. The distance between spectra below which another image is a copy of this one.
    """

    groups: Tensor
    radii: Tensor


def find_copies(
    digests: Sequence[bytes], descriptors: Descriptors, labels: Tensor, max_copy_count: int = MAX_COPY_COUNT
) -> CopyAnalysis:
    """Group the exact copies, by `digests`, and the near copies, by `descriptors`.

    More than `max_copy_count` close images of one size are taken for distinct images that look alike.
    """
    first_indices: dict[bytes, int] = {}
    exact_groups = torch.tensor([first_indices.setdefault(digest, index) for index, digest in enumerate(digests)])
    unique_indices, inverse_indices = exact_groups.unique(return_inverse=True)
    unique_analysis = _find_near_copies(descriptors[unique_indices], labels[unique_indices], max_copy_count)
    groups = unique_indices[unique_analysis.groups]
    return CopyAnalysis(groups[inverse_indices], unique_analysis.radii[inverse_indices])


def _find_near_copies(descriptors: Descriptors, labels: Tensor, max_copy_count: int) -> CopyAnalysis:
    spectra = descriptors.spectra
    median_spread = _compute_contrasts(spectra - spectra.median(0).values).median()
    is_diverse = bool(median_spread > MIN_DIVERSITY * _compute_contrasts(spectra).median())
    pairs, distances, radii = _find_candidates(descriptors, max_copy_count if is_diverse else 1)
    conflict_count = len(pairs[:, labels[pairs[0]] != labels[pairs[1]]].unique())
    if conflict_count > max(MAX_CONFLICT_FRACTION * len(pairs.unique()), MAX_CONFLICT_COUNT):
        pairs, distances, radii = _find_candidates(descriptors, max_copy_count=1)
    is_resized = (descriptors.source_sizes[pairs[0]] != descriptors.source_sizes[pairs[1]]).any(1)
    is_copy = (distances < radii[pairs[0]]) & (is_resized | (distances < MAX_REENCODING_DISTANCE))
    return CopyAnalysis(_get_groups(pairs[:, is_copy], len(descriptors)), radii)


def _find_candidates(descriptors: Descriptors, max_copy_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the indices (2, P) and distances (P,) of the pairs that may be copies, and the match radii (N,).

    All other pairs are distinct. With `max_copy_count=1`, only images that differ in size may be copies.
    """
    image_count = len(descriptors)
    max_radii = CONTRAST_FRACTION * _compute_contrasts(descriptors.spectra)
    heights, widths = descriptors.source_sizes.T
    distinct_distances = torch.full((image_count,), torch.inf, dtype=torch.float64)
    pair_parts = []
    distance_parts = []
    for leaf in _iterate_leaves(descriptors.spectra):
        distances, leaf_neighbors = _find_neighbors(descriptors.spectra[leaf])
        neighbors = leaf[leaf_neighbors]
        images = leaf[:, None].expand_as(neighbors)
        is_resized = (heights[images] != heights[neighbors]) | (widths[images] != widths[neighbors])
        is_candidate = _is_isolated(distances, max_copy_count) | (is_resized & _is_isolated(distances, NEIGHBOR_COUNT))
        is_candidate &= distances < max_radii[images]
        leaf_distances = distances.masked_fill(is_candidate, torch.inf).amin(1)
        distinct_distances[leaf] = distinct_distances[leaf].minimum(leaf_distances)
        pair_parts.append(torch.stack([images[is_candidate], neighbors[is_candidate]]))
        distance_parts.append(distances[is_candidate])

    low_quantile = distinct_distances.kthvalue(1 + int(NEIGHBOR_QUANTILE * image_count)).values
    radii = max_radii.minimum(NEIGHBOR_FRACTION * distinct_distances).minimum(QUANTILE_FRACTION * low_quantile)
    return torch.cat(pair_parts, dim=1), torch.cat(distance_parts), radii


def _compute_contrasts(spectra: Tensor) -> Tensor:
    """Return (N,) the standard deviation of each low-pass filtered image's luma."""
    return spectra[:, 1:LUMA_COEFFICIENT_COUNT].double().square().sum(1).sqrt()


def _is_isolated(distances: Tensor, rank: int) -> Tensor:
    """Return whether each of the sorted `distances` (N, K) is well below that of its row's `rank`-th neighbor."""
    return distances < NEIGHBOR_FRACTION * distances[:, rank - 1, None]


def _iterate_leaves(spectra: Tensor) -> Iterator[Tensor]:
    """Yield the indices in each leaf of each tree. A node is split at the median of a fixed projection."""
    image_count = len(spectra)
    depth = ((image_count - 1) // MAX_LEAF_SIZE).bit_length()
    if depth == 0:
        yield torch.arange(image_count)
        return
    for tree_index in range(TREE_COUNT):
        projections = spectra.double() @ get_fixed_directions(f"tree {tree_index}", depth)
        nodes = [torch.arange(image_count)]
        for projection in projections.T:
            nodes = [child for node in nodes for child in node[projection[node].argsort(stable=True)].chunk(2)]
        yield from nodes


def _find_neighbors(spectra: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sorted distances and the indices, both (N, NEIGHBOR_COUNT), of each row's nearest other rows.

    Ties go to the lower index. Where there are too few rows, the rest are the row itself at an infinite distance.
    """
    row_count = len(spectra)
    rows = torch.arange(row_count)
    vectors = spectra.double()
    squared_norms = vectors.square().sum(1)
    squared_distances = torch.addmm(squared_norms[:, None] + squared_norms, vectors, vectors.T, alpha=-2)
    squared_distances.fill_diagonal_(torch.inf)
    sort_keys = squared_distances * row_count + rows
    neighbors = sort_keys.topk(min(NEIGHBOR_COUNT, row_count), largest=False).indices
    neighbors = torch.cat([neighbors, rows[:, None].expand(-1, NEIGHBOR_COUNT - neighbors.shape[1])], dim=1)
    return squared_distances.gather(1, neighbors).sqrt(), neighbors


def _get_groups(pairs: Tensor, image_count: int) -> Tensor:
    """Return the lowest index in each image's connected component, where `pairs` (2, P) are the edges."""
    indices = torch.arange(image_count)
    if pairs.shape[1] == 0:
        return indices
    from scipy.sparse import coo_array  # slow to import, and most small sets have no copies
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((torch.ones(pairs.shape[1]).numpy(), tuple(pairs.numpy())), shape=(image_count, image_count))
    components = torch.from_numpy(connected_components(graph, directed=False)[1]).long()
    lowest_indices = indices.scatter_reduce(0, components, indices, "amin", include_self=False)
    return lowest_indices[components]
