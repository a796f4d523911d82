"""Tools on traced functions, which the sweep engine and the Hessian share."""

from optgrad.jaxprs.compilation import QUICK_CPU_OPTIONS, compiled
from optgrad.jaxprs.editing import call_edited, calling, edited
from optgrad.jaxprs.fingerprints import digest, fingerprint
from optgrad.jaxprs.interpreter import (
    CALLS,
    ELEMENTWISE,
    bind,
    depends,
    equations,
    footprint,
    inlined,
    interpret,
    is_replayable,
    size_of,
    traffic,
)
from optgrad.jaxprs.windows import from_slices, has_small_window

__all__ = [
    "CALLS",
    "ELEMENTWISE",
    "QUICK_CPU_OPTIONS",
    "bind",
    "call_edited",
    "calling",
    "compiled",
    "depends",
    "digest",
    "edited",
    "equations",
    "fingerprint",
    "footprint",
    "from_slices",
    "has_small_window",
    "inlined",
    "interpret",
    "is_replayable",
    "size_of",
    "traffic",
]
