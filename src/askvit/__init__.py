"""askvit: from labelled images to a hardened classifier and a robustness report.

Names are imported on first use, so that `askvit --help` does not wait for torch. Editors read `__init__.pyi`.
"""

from importlib import import_module
from typing import Any

from askvit import options
from askvit.errors import InputError
from askvit.runtime.signatures import expose_options

__version__ = "0.8.1"
__all__ = [
    "BPDA", "InputError", "attack", "attacks", "audit", "certify", "compare", "create_model", "evaluate", "explain",
    "export", "load", "models", "predict", "study", "train",
]  # fmt: skip

# For each public name: the module that defines it, and the dataclass of its `**options`.
_ENTRY_POINTS = {
    "train": ("training.train", options.TrainOptions),
    "evaluate": ("evaluation.evaluate", options.AttackOptions),
    "audit": ("evaluation.audit.audit", options.AttackOptions),
    "attack": ("evaluation.generate", options.AttackOptions),
    "compare": ("report.comparison", None),
    "certify": ("evaluation.certify", options.CertifyOptions),
    "predict": ("inference.predict", options.PredictOptions),
    "explain": ("explanation.explain", options.ThreatOptions),
    "export": ("inference.export", options.ThreatOptions),
    "study": ("studies.runner", options.StudyOptions),
    "load": ("models.loading", None),
    "create_model": ("models.loading", None),
    "BPDA": ("adaptive.bpda", None),
}


def __getattr__(name: str) -> Any:
    if name in _ENTRY_POINTS:
        module_name, options_class = _ENTRY_POINTS[name]
        entry_point = getattr(import_module(f"askvit.{module_name}"), name)
        if options_class:
            expose_options(entry_point, options_class)
        return entry_point
    if name in __all__:
        return import_module(f"askvit.{name}")
    raise AttributeError(f"module 'askvit' has no attribute {name!r}")
