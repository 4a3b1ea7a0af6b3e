"""Errors of torch's that are known only by their words. One that is worded anew passes through as it is."""

import re

_REFUSED_BY_TRANSFORMS = re.compile(
    r"vmap|functorch|torch\.func|Batching rule|mutate a captured|have storage|[Ss]parse"
)
_NO_DERIVATIVE = re.compile(
    r"derivative for '?([\w:. ]+?)'? is not implemented|backward through (\S+) but no autograd formula"
)
_DTYPES = re.compile(r"same dtype|should be the same|expected scalar type", re.IGNORECASE)


def is_refusal_by_transform(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and bool(_REFUSED_BY_TRANSFORMS.search(str(error)))


def op_without_derivative(error: Exception) -> str | None:
    found = _NO_DERIVATIVE.search(str(error))
    return (found[1] or found[2]) if found else None


def is_of_custom_op(error: Exception) -> bool:
    return "no autograd formula" in str(error)


def is_about_a_freed_graph(error: Exception) -> bool:
    return "through the graph a second time" in str(error)


def is_about_saving_an_inference_tensor(error: Exception) -> bool:
    return "Inference tensors cannot be saved" in str(error)


def is_dtype_mismatch(error: Exception) -> bool:
    return bool(_DTYPES.search(str(error)))


def is_about_a_value(error: Exception) -> bool:
    """Whether a tracer needed a tensor's value."""
    return bool(re.search(r"data.dependent", str(error), re.IGNORECASE))


def is_about_a_symbol(error: Exception) -> bool:
    """Whether one of torch's kernels or derivatives needs a plain number in place of a symbolic one."""
    return bool(re.search(r"SymInt|symbolic|not tracked with proxy", str(error)))


def is_about_waiting(warning: Warning | str) -> bool:
    """Whether `torch.cuda.set_sync_debug_mode` saw the host wait for the device."""
    return "called a synchronizing" in str(warning)
