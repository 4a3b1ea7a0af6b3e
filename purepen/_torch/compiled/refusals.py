"""What `compile=True` says when it cannot capture a critic."""

import os
import re
import traceback

import torch

import purepen
from purepen._core.errors import UnsupportedCritic
from purepen._torch.compat import messages

_LIBRARIES = tuple(os.path.dirname(str(library.__file__)) + os.sep for library in (torch, purepen))
_STANDARD = re.compile(re.escape(os.path.dirname(os.__file__) + os.sep) + r"(?!site-packages|dist-packages)")
_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)\n(?: {4}(.*))?')
_OUTSIDE = (
    "Use torch.where, or pass the number in args. If that is an augmentation, keep it outside the call: "
    "penalty(critic, None, augment(real), ...) penalises the gradient by the augmented images. For the "
    "gradient through the augmentation, make its choices first and hand them to the critic as tensors"
)


def refused(reason: str, remedy: str) -> UnsupportedCritic:
    return UnsupportedCritic(
        f"compile=True needs a critic that one graph can stand for, but {reason}. {remedy}, or leave compile "
        "off."
    )


def explained(error: Exception) -> UnsupportedCritic:
    """Of Dynamo, or of the tracer."""
    place = where(error)
    if messages.is_about_a_value(error):
        return refused(f"it branches on a tensor's value, or takes a number from one{place}", _OUTSIDE)
    said = " ".join(line.strip().rstrip(".") + "." for line in str(error).splitlines()[:2] if line.strip())
    return refused(
        f"torch cannot follow it{place}. It says: {said.rstrip('.')}",
        "Write that in torch ops, or do it before the call and pass the result in args",
    )


def where(error: Exception) -> str:
    """The last line of the user's that was being followed."""
    stack = traceback.format_list(getattr(error, "real_stack", None) or [])
    frames = _FRAME.findall("\n".join([*stack, *getattr(error, "__notes__", ())]))
    own = [frame for frame in frames if not (frame[0].startswith(_LIBRARIES) or _STANDARD.match(frame[0]))]
    return "".join(f", at {file}:{line} (`{code.strip() or name}`)" for file, line, name, code in own[-1:])
