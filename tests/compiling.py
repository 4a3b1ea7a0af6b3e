"""XLA's options for programs that run once on a few numbers, so that compiling is all that takes time."""

import functools

import jax


@functools.cache
def quick_options():
    """Those that this JAX knows. They are for its CPU compiler."""
    wanted = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 0}
    on_cpu = jax.numpy.zeros(()).device.platform == "cpu"
    return {name: value for name, value in wanted.items() if on_cpu and _is_known({name: value})}


def _is_known(options):
    try:
        jax.jit(lambda: 0, compiler_options=options)()
    except (jax.errors.JaxRuntimeError, ValueError):
        return False
    return True
