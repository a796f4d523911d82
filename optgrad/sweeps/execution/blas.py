"""Keep LAPACK's own threads from competing with a sweep's workers."""

import contextlib
from typing import Any

from optgrad.compiler import LAPACK
from optgrad.sweeps.planning.plan import Plan


def blas_threads_shared_out(plan: Plan) -> Any:
    """Limit each call of the BLAS library to its run's share of the cores, until the result exits.

    Its idle threads spin, which takes the cores from XLA even while nothing is being factorized.
    """
    factorizes = any(group.run.step.primitives & LAPACK for group in plan.groups)
    if not (plan.hardware.is_cpu and factorizes):
        return contextlib.nullcontext()
    # JAX uses SciPy's LAPACK, and only a library that has been loaded can be limited.
    import scipy.linalg  # noqa: F401
    from threadpoolctl import threadpool_limits

    return threadpool_limits(max(1, plan.hardware.workers // plan.runs), user_api="blas")
