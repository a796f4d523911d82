"""Read, replay and rewrite traced functions. All rewriting for speed goes through `Rewriter`."""

from optgrad.compiler.blocks.blocking import in_blocks
from optgrad.compiler.compilation import compiled
from optgrad.compiler.jaxprs.axes import result_axis
from optgrad.compiler.jaxprs.constants import closed_over_arrays, for_any_device
from optgrad.compiler.jaxprs.dependence import (
    NO_TAGS,
    Tags,
    are_among,
    computed_from,
    depends,
    propagate,
    settled,
)
from optgrad.compiler.jaxprs.descriptions import may_test_types
from optgrad.compiler.jaxprs.editing import calling, edited, without_dead_code
from optgrad.compiler.jaxprs.families import CALLS, ELEMENTWISE, LAPACK, UNMAPPABLE
from optgrad.compiler.jaxprs.fingerprints import digest, fingerprint
from optgrad.compiler.jaxprs.interpreter import bind, call, equations, interpret, primitives
from optgrad.compiler.jaxprs.normal_form import Arithmetic, NormalForm, normal_form
from optgrad.compiler.jaxprs.replay import is_replayable, opening_jits, replayed, without_leaks
from optgrad.compiler.jaxprs.scalars import hoisted
from optgrad.compiler.jaxprs.sizes import footprint, peak, size_of, traffic
from optgrad.compiler.jaxprs.values import is_concrete, is_key
from optgrad.compiler.options import compile_with, compiler_options
from optgrad.compiler.passes.column_major import Storage
from optgrad.compiler.rewriter import PASS_NAMES, Phase, Rewriter
from optgrad.compiler.routines import one_at_a_time
from optgrad.compiler.target import Target

__all__ = [
    "CALLS",
    "ELEMENTWISE",
    "LAPACK",
    "NO_TAGS",
    "PASS_NAMES",
    "UNMAPPABLE",
    "Arithmetic",
    "NormalForm",
    "Phase",
    "Rewriter",
    "Storage",
    "Tags",
    "Target",
    "are_among",
    "bind",
    "call",
    "calling",
    "closed_over_arrays",
    "compile_with",
    "compiled",
    "compiler_options",
    "computed_from",
    "depends",
    "digest",
    "edited",
    "equations",
    "fingerprint",
    "footprint",
    "for_any_device",
    "hoisted",
    "in_blocks",
    "interpret",
    "is_concrete",
    "is_key",
    "is_replayable",
    "may_test_types",
    "normal_form",
    "one_at_a_time",
    "opening_jits",
    "peak",
    "primitives",
    "propagate",
    "replayed",
    "result_axis",
    "settled",
    "size_of",
    "traffic",
    "without_dead_code",
    "without_leaks",
]
