"""Tools on traced functions, which the sweep engine and the Hessian share."""

from optgrad.jaxprs.compilation import compiled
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
    size_of,
)

__all__ = [
    "CALLS",
    "ELEMENTWISE",
    "bind",
    "compiled",
    "depends",
    "digest",
    "equations",
    "fingerprint",
    "footprint",
    "inlined",
    "interpret",
    "size_of",
]
