"""The stored record by which a model recognizes the images that it was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from askvit.leakage.descriptors import get_fixed_directions, get_fixed_integers
from askvit.runtime.pixels import DIGEST_BYTES

# The stored codes depend on CODE_BITS and on `_compute_code_bits`.
CODE_BITS = 256
MAX_HAMMING_DISTANCE = 64  # unrelated codes are this close with a probability of about 2e-16
STEPS_PER_RADIUS = 3.2  # at this quantization step, an image at the match radius differs in about that many bits
MIN_STEP = 8  # an image with a smaller step, such as a constant one, is recognized by its digest only
STEP_SIGNIFICANT_BITS = 4  # few distinct steps, since a query is encoded once for each
BLOCK_SIZE = 2048  # codes are computed and compared in blocks of this many images, which bounds memory


@dataclass(frozen=True, eq=False)
class TrainingImageIndex:
    """Hashes and near-copy codes of a model's training and validation images. It is falsy if they are unknown.

    Attributes:
        digests: The exact hashes, including those of the runs that the model was fine-tuned from. A bundled
            model has only codes.
        codes: (N, CODE_BITS / 8) uint8. Runs from askvit 0.4.2 have none.
        steps: (N,) int32 quantization step of each code.
        image_count: The number of distinct images that the latest run used. 0 if unknown, as for askvit 0.4.2.
        held_out_digests: The exact hashes of the test images that the latest run held out.
    """

    digests: frozenset[bytes] = field(default=frozenset(), repr=False)
    codes: Tensor = field(default_factory=lambda: torch.empty(0, CODE_BITS // 8, dtype=torch.uint8), repr=False)
    steps: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int32), repr=False)
    image_count: int = 0
    held_out_digests: frozenset[bytes] = field(default=frozenset(), repr=False)

    def __bool__(self) -> bool:
        return bool(self.digests or len(self.codes))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TrainingImageIndex) and self.digests == other.digests and self.codes.equal(other.codes)

    def __hash__(self) -> int:
        return hash(self.digests)

    def add_images(self, digests: Sequence[bytes], spectra: Tensor, radii: Tensor) -> Self:
        """Return an index that also holds N images, given their `spectra` and their `radii` from `find_copies`."""
        mantissas, exponents = torch.frexp(STEPS_PER_RADIUS * radii)
        rounded_mantissas = (mantissas * 2**STEP_SIGNIFICANT_BITS).round()
        steps = torch.ldexp(rounded_mantissas, exponents - STEP_SIGNIFICANT_BITS).int()
        code_parts = [self.codes]
        step_parts = [self.steps]
        coded_digests = self.digests if len(self.codes) else frozenset()
        is_new = torch.tensor([digest not in coded_digests for digest in digests], dtype=torch.bool)
        for indices in (is_new & (steps >= MIN_STEP)).nonzero()[:, 0].split(BLOCK_SIZE):
            bits = _compute_code_bits(_project_spectra(spectra[indices]), steps[indices, None])
            code_parts.append(torch.from_numpy(np.packbits(bits.numpy(), axis=1)))
            step_parts.append(steps[indices])
        return replace(
            self, digests=self.digests | set(digests), codes=torch.cat(code_parts), steps=torch.cat(step_parts)
        )

    def match_images(self, digests: Sequence[bytes], spectra: Tensor) -> Tensor:
        """Return (N,) bool: whether each image is an exact or a near copy of an image in the index."""
        is_match = torch.tensor([digest in self.digests for digest in digests], dtype=torch.bool)
        indices_by_step = {step: (self.steps == step).nonzero()[:, 0] for step in self.steps.unique().tolist()}
        for query_indices in (~is_match).nonzero()[:, 0].split(BLOCK_SIZE):
            projections = _project_spectra(spectra[query_indices])
            for step, code_indices in indices_by_step.items():
                query_bits = _compute_code_bits(projections, step)
                is_match[query_indices] |= _is_near_any(query_bits, self.codes[code_indices])
        return is_match

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the content of a run's `seen.safetensors`."""
        return {
            "digests": _pack_digests(self.digests),
            "codes": self.codes,
            "steps": self.steps,
            "image_count": torch.tensor([self.image_count]),
            "held_out_digests": _pack_digests(self.held_out_digests),
        }

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        """The inverse of `to_tensors`. askvit 0.4.2 stored only "digests"."""
        tensors = cls().to_tensors() | tensors
        return cls(
            digests=_unpack_digests(tensors["digests"]),
            codes=tensors["codes"].clone(),
            steps=tensors["steps"].to(torch.int32, copy=True),
            image_count=int(tensors["image_count"]),
            held_out_digests=_unpack_digests(tensors["held_out_digests"]),
        )


def _project_spectra(spectra: Tensor) -> Tensor:
    return (spectra.double() @ get_fixed_directions("code directions", CODE_BITS)).int()


def _compute_code_bits(projections: Tensor, steps: Tensor | int) -> Tensor:
    """Return (N, CODE_BITS) uint8: the parity of each projection's bin, where a bin is `steps` wide.

    Two images that are far apart, relative to the step, agree in half of their bits whatever their content. So, unlike
    the signs of the projections, the bits do not tell in which direction an image lies from any other.
    """
    offsets = (get_fixed_integers("code offsets", CODE_BITS) % (2 * steps)).int()
    return ((projections + offsets) // steps).bitwise_and(1).byte()


def _is_near_any(query_bits: Tensor, codes: Tensor) -> Tensor:
    """Return (N,) bool: whether each row of `query_bits` is within `MAX_HAMMING_DISTANCE` of one of `codes`."""
    query_signs = 2 * query_bits.float() - 1
    is_near = torch.zeros(len(query_bits), dtype=torch.bool)
    for block in codes.split(BLOCK_SIZE):
        code_signs = 2 * torch.from_numpy(np.unpackbits(block.numpy(), axis=1)).float() - 1
        is_near |= (query_signs @ code_signs.T).amax(1) >= CODE_BITS - 2 * MAX_HAMMING_DISTANCE
    return is_near


def _pack_digests(digests: frozenset[bytes]) -> Tensor:
    digest_bytes = np.frombuffer(bytearray().join(sorted(digests)), np.uint8)
    return torch.from_numpy(digest_bytes.reshape(-1, DIGEST_BYTES))


def _unpack_digests(rows: Tensor) -> frozenset[bytes]:
    return frozenset(row.tobytes() for row in rows.numpy())
