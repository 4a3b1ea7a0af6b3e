"""Why a critic runs uncompiled, and at which line of the user's."""

import os
import re
import traceback

import torch

import purepen
from purepen._torch.compat import dynamo, messages

_LIBRARIES = tuple(os.path.dirname(str(library.__file__)) + os.sep for library in (torch, purepen))
_STANDARD = re.compile(re.escape(os.path.dirname(os.__file__) + os.sep) + r"(?!site-packages|dist-packages)")
_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)\n(?: {4}(.*))?')


class Uncompilable(Exception):
    """A cause that purepen has found itself."""


def cause_of(error: Exception) -> str:
    stack = traceback.format_list(getattr(error, "real_stack", None) or [])
    frames = _FRAME.findall("\n".join([*stack, *getattr(error, "__notes__", ())]))
    own = [frame for frame in frames if not (frame[0].startswith(_LIBRARIES) or _STANDARD.match(frame[0]))]
    place = "".join(f", at {file}:{line} (`{code.strip() or name}`)" for file, line, name, code in own[-1:])
    if isinstance(error, Uncompilable):
        return f"{error}{place}"
    if messages.is_about_a_value(error):
        return f"it branches on a tensor's value, or takes a number from one{place}"
    lines = [line.strip().removeprefix("Explanation:").strip(" .") for line in str(error).splitlines()[:2]]
    failure = "follow it" if isinstance(error, dynamo.Failure) else f"compile it ({type(error).__name__})"
    return f"torch cannot {failure}{place}. It says: {'. '.join(filter(None, lines))[:400]}"
