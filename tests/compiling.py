"""XLA's options for programs that run once on a few numbers, so that compiling is all that takes time."""

import contextlib
from unittest import mock

import jax
from jax._src import compiler
from jax._src.interpreters import mlir
from jax.extend.mlir import ir

QUICK_ON_CPU = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 0}


@contextlib.contextmanager
def quickly():
    """Compile with little effort. XLA_FLAGS would reach the programs that tests start too."""
    on_cpu = jax.numpy.zeros(()).device.platform == "cpu"
    quick = {name: value for name, value in QUICK_ON_CPU.items() if on_cpu and _is_known({name: value})}
    options_for, new_context = compiler.get_compile_options, mlir.make_ir_context
    shared = new_context()

    def quick_options(*args, env_options_overrides=None, **kwargs):
        return options_for(*args, env_options_overrides={**(env_options_overrides or {}), **quick}, **kwargs)

    def context():
        """Making one takes longer than compiling an op. A program lowered inside another needs its own."""
        return shared if ir.Context.current is None else new_context()

    with (
        mock.patch.object(compiler, "get_compile_options", quick_options),
        mock.patch.object(mlir, "make_ir_context", context),
    ):
        yield


def _is_known(options):
    try:
        jax.jit(lambda: 0, compiler_options=options)()
    except (jax.errors.JaxRuntimeError, ValueError):
        return False
    return True
