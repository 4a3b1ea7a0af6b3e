"""`compile=True`: the autograd engine's passes, traced into one graph and compiled by Inductor."""

from purepen._torch.engines.compiled.engine import solve

__all__ = ["solve"]
