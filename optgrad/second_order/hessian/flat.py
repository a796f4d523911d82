"""Parameters as one vector, and the limit on how long that vector may be."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optgrad.transforms.leaves import Tree, has_dtype, restored, trainable

# A float32 Hessian of this size takes 1 GiB, and a Newton step a few times that.
MAX_PARAMS = 16_384


class Flat(NamedTuple):
    """The real leaves of some parameters, in at least single precision."""

    params: Tree
    leaves: list[jax.Array]
    structure: Any

    @classmethod
    def of(cls, params: Tree) -> "Flat":
        leaves, structure = jax.tree.flatten(trainable(params))
        # Python floats become arrays of a definite type, which a loop can carry.
        return cls(params, [jnp.asarray(leaf, leaf.dtype) for leaf in leaves], structure)

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in self.leaves)

    @property
    def dtype(self) -> Any:
        return jnp.result_type(jnp.float32, *(leaf.dtype for leaf in self.leaves))

    @property
    def point(self) -> jax.Array:
        return self.ravel(self.leaves)

    def tree(self, leaves: list[jax.Array]) -> Tree:
        """The parameters with other values in these leaves. Integer leaves are as they were."""
        return restored(self.structure.unflatten(leaves), self.params)

    def ravel(self, leaves: list[Any]) -> jax.Array:
        return jnp.concatenate([jnp.zeros(0, self.dtype), *(jnp.ravel(x) for x in leaves)])

    def unravel(self, vector: jax.Array) -> list[jax.Array]:
        pieces = jnp.split(vector, np.cumsum([leaf.size for leaf in self.leaves]))
        pairs = zip(pieces, self.leaves, strict=False)
        return [piece.reshape(leaf.shape).astype(leaf.dtype) for piece, leaf in pairs]

    def function(
        self, fn: Callable[..., Any], *args: Any
    ) -> Callable[[list[jax.Array]], jax.Array]:
        """`fn` as a function of the leaves, checked to be a scalar."""

        def of_leaves(leaves: list[jax.Array]) -> jax.Array:
            value = fn(self.tree(leaves), *args)
            if not has_dtype(value, jnp.floating) or jnp.shape(value):
                found = jax.typeof(value) if hasattr(value, "dtype") else type(value).__name__
                raise ValueError(
                    f"The loss must be a real scalar, but is {found}. Sum or average it."
                )
            return jnp.asarray(value)

        return of_leaves

    def on_vector(self, loss: Callable[[list[jax.Array]], jax.Array]) -> Callable[..., jax.Array]:
        """A function of the leaves, as one of the vector that holds them all."""
        return lambda vector: loss(self.unravel(vector)).astype(self.dtype)

    def check_real(self) -> None:
        if any(map(jnp.iscomplexobj, self.leaves)):
            raise TypeError(
                "Second-order methods need real parameters, but some are complex. Keep their real "
                "and imaginary parts as separate leaves."
            )

    def check_dense(self, max_params: int) -> None:
        """Refuse parameters whose Hessian cannot be formed."""
        self.check_real()
        if self.size > max_params:
            gib = self.size**2 * self.dtype.itemsize / 2**30
            raise ValueError(
                f"{self.size:,} parameters are more than max_params={max_params:,}. Their Hessian "
                f"would take {gib:,.2f} GiB of memory, and a Newton step up to {6 * gib:,.2f} GiB. "
                "Use optax.lbfgs to minimize and og.sharpness for curvature, or raise max_params."
            )
