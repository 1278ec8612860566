"""Parsimonious (Moon, An and Song, 2019): a coarse-to-fine lazy greedy search over blocks of +eps and -eps.

The search of one image is sequential. Each image therefore runs as a generator that yields the block flips to score,
and the requests of all images are batched.
"""

import heapq
import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import batched, islice

import numpy as np
import torch
from torch import Tensor

from askvit.attacks import losses
from askvit.attacks.base import Access, Attack
from askvit.attacks.registry import register_attack
from askvit.attacks.state import AttackState, mask_to_indices
from askvit.threat_models.lp import Linf

type Block = tuple[int, slice, slice]  # a square in one channel
type Search = Generator[list[Block], list[float]]
EMPTY_BLOCK: Block = (0, slice(0), slice(0))
INITIAL_GRID_SIZE = 8  # the approximate number of blocks along the longer side


@register_attack
@dataclass(frozen=True, kw_only=True)
class Parsimonious(Attack):
    """Searches the vertices of the Linf ball."""

    queries: int = 10_000
    blocks_per_batch: int = 64
    required_access = Access.SCORES
    supported_threat_models = (Linf,)
    supports_targets = True
    full_precision = True  # a small block changes the logits by less than bf16 resolves

    def run(self, state: AttackState) -> None:
        active = state.start()
        seeds = torch.randint(2**31, (len(active),), generator=state.generator, device=state.generator.device).tolist()
        lower_bounds = (active.clean - state.threat.eps).clamp(0, 1).cpu().numpy()
        upper_bounds = (active.clean + state.threat.eps).clamp(0, 1).cpu().numpy()
        vertices = {}
        searches = {}
        for index, row in enumerate(active.rows.tolist()):
            vertices[row] = _Vertex(lower_bounds[index], upper_bounds[index])
            searches[row] = self._search_image(vertices[row], seeds[index])

        requests = {row: next(search) for row, search in searches.items()}
        while requests:
            remaining_queries = (self.queries - state.queries).tolist()
            requests = {row: blocks[: remaining_queries[row]] for row, blocks in requests.items()}
            flip_losses = iter(_score_flips(state, vertices, requests))
            is_done = (state.is_successful | (state.queries >= self.queries)).tolist()
            responses = {row: list(islice(flip_losses, len(blocks))) for row, blocks in requests.items()}
            requests = {row: searches[row].send(response) for row, response in responses.items() if not is_done[row]}

        active.x = _render_flips([(vertex, EMPTY_BLOCK) for vertex in vertices.values()]).to(active.rows.device)
        active.remove(state.is_successful[active.rows])
        state.finish(active.rows, active.x)

    def _search_image(self, vertex: _Vertex, seed: int) -> Search:
        """Yield lists of blocks indefinitely, and receive the loss after flipping each block alone."""
        (loss,) = yield [EMPTY_BLOCK]
        for blocks in self._iterate_block_batches(vertex.pixels.shape, np.random.default_rng(seed)):
            for is_deletion in (False, True):
                candidates = [block for block in blocks if vertex.is_at_upper_bound(block) == is_deletion]
                if not candidates:
                    continue
                flip_losses = yield candidates
                heap = sorted((loss - flip_loss, index) for index, flip_loss in enumerate(flip_losses))
                _, index = heapq.heappop(heap)
                vertex.flip_block(candidates[index])  # even if it decreases the loss, as in the original
                loss = flip_losses[index]
                while heap:
                    _, index = heapq.heappop(heap)
                    (flip_loss,) = yield [candidates[index]]
                    cost = loss - flip_loss
                    if heap and cost > heap[0][0]:
                        heapq.heappush(heap, (cost, index))
                    elif cost > 0 or (is_deletion and cost == 0):
                        break
                    else:
                        vertex.flip_block(candidates[index])
                        loss = flip_loss

    def _iterate_block_batches(self, shape: tuple[int, ...], rng: np.random.Generator) -> Iterator[list[Block]]:
        """Yield the blocks of an image of `shape` in random order, and halve their size after each pass."""
        channel_count, height, width = shape
        size = 2 ** max(round(math.log2(max(height, width) / INITIAL_GRID_SIZE)), 0)
        while True:
            grid_shape = (channel_count, math.ceil(height / size), math.ceil(width / size))
            permutation = rng.permutation(math.prod(grid_shape))
            for offset in range(0, len(permutation), self.blocks_per_batch):
                flat_indices = permutation[offset : offset + self.blocks_per_batch]
                coordinates = np.transpose(np.unravel_index(flat_indices, grid_shape)).tolist()
                yield [
                    (channel, slice(row * size, (row + 1) * size), slice(column * size, (column + 1) * size))
                    for channel, row, column in coordinates
                ]
            size = max(size // 2, 1)


class _Vertex:
    """A vertex of the Linf ball, stored with the opposite vertex so that a flip is a swap."""

    def __init__(self, lower_bound: np.ndarray, upper_bound: np.ndarray) -> None:
        self.pixels = lower_bound
        self.opposite_pixels = upper_bound

    def is_at_upper_bound(self, block: Block) -> bool:
        index = (block[0], block[1].start, block[2].start)
        return bool(self.pixels[index] > self.opposite_pixels[index])

    def flip_block(self, block: Block) -> None:
        previous_pixels = self.pixels[block].copy()
        self.pixels[block] = self.opposite_pixels[block]
        self.opposite_pixels[block] = previous_pixels


def _score_flips(state: AttackState, vertices: dict[int, _Vertex], requests: dict[int, list[Block]]) -> list[float]:
    """Return the loss after each requested flip, in order, and submit the successful ones to the verifier."""
    loss = state.orient_loss(losses.log_odds_loss)
    flips = [(row, block) for row, blocks in requests.items() for block in blocks]
    flip_losses: list[float] = []
    for chunk in batched(flips, state.queue_size, strict=False):
        rows = torch.tensor([row for row, _ in chunk], device=state.labels.device)
        candidates = _render_flips([(vertices[row], block) for row, block in chunk]).to(rows.device)
        logits = state.query(rows, candidates)
        goals = state.goals[rows]
        flip_losses += loss(logits, goals).nan_to_num(-torch.inf).tolist()
        success_indices = mask_to_indices(state.succeeds(logits, goals)).tolist()
        last_success_by_row = {chunk[index][0]: index for index in success_indices}
        for index in last_success_by_row.values():
            state.finish(rows[index : index + 1], candidates[index : index + 1])
    return flip_losses


def _render_flips(flips: list[tuple[_Vertex, Block]]) -> Tensor:
    """Return a copy of each vertex (N, C, H, W) with its block flipped."""
    images = np.stack([vertex.pixels for vertex, _ in flips])
    for image, (vertex, block) in zip(images, flips, strict=True):
        image[block] = vertex.opposite_pixels[block]
    return torch.from_numpy(images)
