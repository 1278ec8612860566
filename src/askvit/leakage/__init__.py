"""Detects exact and near copies of images, so that training images are never scored as test images.

docs/leakage.md describes the method and its limits.
"""

from askvit.leakage.copies import CopyAnalysis, find_copies
from askvit.leakage.descriptors import Descriptors, compute_descriptors
from askvit.leakage.index import TrainingImageIndex

__all__ = ["CopyAnalysis", "Descriptors", "TrainingImageIndex", "compute_descriptors", "find_copies"]
