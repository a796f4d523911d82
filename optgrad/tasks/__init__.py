"""Ready-made problems, and tasks from Flax and Equinox models. None of them downloads anything.

Each function can be passed to `sweep` as it is, and its arguments then serve as axes.
"""

from optgrad.tasks.language import language_model
from optgrad.tasks.modules import from_equinox, from_linen, from_nnx
from optgrad.tasks.physics import pinn
from optgrad.tasks.problems import digits, digits_cnn, mnist1d, moons, polynomial, recurrent
from optgrad.tasks.supervised import supervised
from optgrad.tasks.surfaces import bowl, rosenbrock, saddle, surface
from optgrad.tasks.windows import windows

__all__ = [
    "bowl",
    "digits",
    "digits_cnn",
    "from_equinox",
    "from_linen",
    "from_nnx",
    "language_model",
    "mnist1d",
    "moons",
    "pinn",
    "polynomial",
    "recurrent",
    "rosenbrock",
    "saddle",
    "supervised",
    "surface",
    "windows",
]
