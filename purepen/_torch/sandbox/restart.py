"""Start a call again, knowing something about its critic that only running it could tell."""

import enum
from collections.abc import Sequence

from torch import Tensor


class Need(enum.StrEnum):
    """What a critic turned out to need. Each costs time, so no call provides it unasked."""

    INITIALISATION = "a lazy module must see data once before it has parameters"
    PARAMETER_COPIES = "the critic changes its own parameters"
    EARLY_SEED = "the critic saves or seeds the global generators itself"
    THIRD_DERIVATIVE = "the critic takes a gradient in its forward pass"
    AUTOGRAD = "torch.func cannot take the second derivative"
    FLOAT16 = "the backward passes must be scaled"
    THAWED = "the critic unfreezes parameters"
    WHOLE_GRAPH = "a checkpoint's replay would miss something"
    WHOLE_PARAMETERS = "the critic uses or changes a sharded parameter outside its unit"


class Restart(BaseException):
    """Not an `Exception`, which the critic might catch."""

    def __init__(self, need: Need, thawed: Sequence[Tensor] = ()) -> None:
        self.need, self.thawed = need, thawed
