"""Ready-made problems, and tasks from Flax and Equinox models. None of them downloads anything.

Each function can be passed to `sweep` as it is, and its arguments then serve as axes.
"""

from optgrad.tasks.modules import from_equinox, from_linen, from_nnx
from optgrad.tasks.problems import digits, digits_cnn, mnist1d, moons, polynomial
from optgrad.tasks.supervised import supervised
from optgrad.tasks.surfaces import bowl, rosenbrock, saddle, surface

__all__ = [
    "bowl",
    "digits",
    "digits_cnn",
    "from_equinox",
    "from_linen",
    "from_nnx",
    "mnist1d",
    "moons",
    "polynomial",
    "rosenbrock",
    "saddle",
    "supervised",
    "surface",
]
