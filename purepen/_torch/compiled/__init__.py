"""`compile=True`: the eager engine's passes, traced into one graph and compiled by Inductor."""

from purepen._torch.compiled.engine import solve

__all__ = ["solve"]
