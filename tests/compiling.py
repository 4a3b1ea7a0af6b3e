"""XLA's options for programs that run once on a few numbers, so that compiling is all that takes time."""

import contextlib
import functools
from unittest import mock

import jax
from jax._src import compiler
from jax._src.interpreters import mlir

QUICK_ON_CPU = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 0}


@contextlib.contextmanager
def quickly():
    """Compile with little effort. XLA_FLAGS would reach the programs that tests start too."""
    on_cpu = jax.numpy.zeros(()).device.platform == "cpu"
    quick = {name: value for name, value in QUICK_ON_CPU.items() if on_cpu and _is_known({name: value})}
    options_for = compiler.get_compile_options

    def quick_options(*args, env_options_overrides=None, **kwargs):
        return options_for(*args, env_options_overrides={**(env_options_overrides or {}), **quick}, **kwargs)

    with (
        mock.patch.object(compiler, "get_compile_options", quick_options),
        # A new MLIR context for each program takes longer than compiling a single op.
        mock.patch.object(mlir, "make_ir_context", functools.cache(mlir.make_ir_context)),
    ):
        yield


def _is_known(options):
    try:
        jax.jit(lambda: 0, compiler_options=options)()
    except (jax.errors.JaxRuntimeError, ValueError):
        return False
    return True
