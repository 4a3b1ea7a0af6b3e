"""What a forward pass can do in place of an op, while it is a function mode."""

from collections.abc import Sequence

from purepen._core.options import Function
from purepen._torch.arrays import Argument, Arguments, Keywords
from purepen._torch.attempt import Attempt
from purepen._torch.checkpoint.tape import first_of
from purepen._torch.compat import patches, private
from purepen._torch.functions import kernels
from purepen._torch.route import Route


class PassMode(patches.Listener):
    """The part of a `ForwardPass` that the handlers in `ops.py` use."""

    def __init__(self, attempt: Attempt, route: Route) -> None:
        self.attempt, self.route = attempt, route
        self.seen, self.recorder = attempt.seen, attempt.checkpoints.recorder

    def call(self, ways: Sequence[Function], args: Arguments, kwargs: Keywords) -> Argument:
        """The first result of `ways` that is not `NotImplemented`. Inside a checkpoint, it is recorded."""
        return (
            self.recorder.run(ways, args, kwargs) if self.recorder.is_on else first_of(ways, args, kwargs)[0]
        )

    def entering(self, fn: Function, *args: Argument, **kwargs: Argument) -> Argument:
        """Call Python code with this pass as a function mode, so that it sees the ops inside."""
        below, was_mode = private.function_modes(), self.is_mode
        try:
            self.is_mode = True
            private.set_function_modes(below if self in below else [*below, self])
            return fn(*args, **kwargs)
        finally:
            private.set_function_modes(below)
            self.is_mode = was_mode

    def differenced(self, name: str, kernel: Function, args: Arguments, kwargs: Keywords) -> Argument:
        """Call a kernel, and give its result a node whose second derivative is a difference."""
        span = self.recorder.open()
        result = self.recorder.run([kernel], args, kwargs, name=name)
        return patches.unheard(
            kernels.differenced, self.attempt.checkpoints, span, name, (args, kwargs), result
        )
