"""Tasks from Flax Linen, Flax NNX and Equinox models. Each library is imported on first use."""

from optgrad.tasks.modules.equinox import from_equinox
from optgrad.tasks.modules.linen import from_linen
from optgrad.tasks.modules.nnx import from_nnx

__all__ = ["from_equinox", "from_linen", "from_nnx"]
