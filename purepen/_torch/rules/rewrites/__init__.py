"""Ops that torch cannot differentiate twice, or under `vmap`, spelled again in ops that it can."""
