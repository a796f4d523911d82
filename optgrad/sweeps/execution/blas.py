"""Keep LAPACK's own threads from competing with a sweep's workers."""

import contextlib
from typing import Any

from optgrad.compiler import LAPACK
from optgrad.sweeps.planning.plan import Plan


def one_blas_thread_per_worker(plan: Plan) -> Any:
    """Limit the BLAS library to the thread that calls it, until the returned context exits.

    Its idle threads spin, which takes the cores from XLA even while nothing is being factorized.
    """
    factorizes = any(group.run.step.primitives & LAPACK for group in plan.groups)
    if not (plan.hardware.is_cpu and factorizes):
        return contextlib.nullcontext()
    # JAX uses SciPy's LAPACK, and only a library that has been loaded can be limited.
    import scipy.linalg  # noqa: F401
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1, user_api="blas")
