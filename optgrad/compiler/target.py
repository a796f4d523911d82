"""The kind of device that a program is for."""

import dataclasses
from typing import Self

import jax


@dataclasses.dataclass(frozen=True)
class Target:
    """Everything that differs between a CPU and an accelerator asks `is_cpu`, and nothing else."""

    platform: str

    @classmethod
    def default(cls) -> Self:
        """The target of JAX's default back end."""
        return cls(jax.default_backend())

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"
