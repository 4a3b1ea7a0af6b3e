"""Ops that torch cannot differentiate twice, or under ``vmap``, spelled again in ops that it can."""

from collections.abc import Callable
from typing import Any

REWRITES: dict[Callable[..., Any], Callable[..., Any]] = {}
