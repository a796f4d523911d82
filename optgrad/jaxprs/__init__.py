"""Tools on traced functions, which the sweep engine and the Hessian share."""

from optgrad.jaxprs.axes import result_axis
from optgrad.jaxprs.blocking import in_blocks
from optgrad.jaxprs.compilation import QUICK_CPU_OPTIONS, compiled, known_options
from optgrad.jaxprs.constants import closed_over_arrays, for_any_device
from optgrad.jaxprs.dependence import (
    NO_TAGS,
    Tags,
    are_among,
    computed_from,
    depends,
    propagate,
    settled,
)
from optgrad.jaxprs.descriptions import may_test_types
from optgrad.jaxprs.editing import call_edited, calling, edited
from optgrad.jaxprs.fingerprints import digest, fingerprint
from optgrad.jaxprs.interpreter import (
    CALLS,
    ELEMENTWISE,
    bind,
    call,
    equations,
    has_tracers,
    inlined,
    interpret,
    is_key,
    is_replayable,
    primitives,
)
from optgrad.jaxprs.lapack import LAPACK, one_matrix_at_a_time
from optgrad.jaxprs.normal_form import Arithmetic, NormalForm, normal_form
from optgrad.jaxprs.scalars import hoisted
from optgrad.jaxprs.sizes import footprint, peak, size_of, traffic
from optgrad.jaxprs.windows import from_slices, has_small_window, windows_from_slices

__all__ = [
    "CALLS",
    "ELEMENTWISE",
    "LAPACK",
    "NO_TAGS",
    "QUICK_CPU_OPTIONS",
    "Arithmetic",
    "NormalForm",
    "Tags",
    "are_among",
    "bind",
    "call",
    "call_edited",
    "calling",
    "closed_over_arrays",
    "compiled",
    "computed_from",
    "depends",
    "digest",
    "edited",
    "equations",
    "fingerprint",
    "footprint",
    "for_any_device",
    "from_slices",
    "has_small_window",
    "has_tracers",
    "hoisted",
    "in_blocks",
    "inlined",
    "interpret",
    "is_key",
    "is_replayable",
    "known_options",
    "may_test_types",
    "normal_form",
    "one_matrix_at_a_time",
    "peak",
    "primitives",
    "propagate",
    "result_axis",
    "settled",
    "size_of",
    "traffic",
    "windows_from_slices",
]
