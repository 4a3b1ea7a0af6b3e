"""The one list of critic features, which drives the tests and the table in docs/critics.md."""

import pytest

from tests.torch.critics import control, functions, kernels, shapes, state

FEATURES = [*kernels.FEATURES, *functions.FEATURES, *control.FEATURES, *state.FEATURES, *shapes.FEATURES]
COLUMNS = ("textbook", "torch.func", "batch", "vmap", "jax")


def cases_where(column, *outcomes):
    """Parameters `(case, outcome)` for the cases whose cell in `column` is one of `outcomes`, or any."""
    return [
        pytest.param(case, outcome, id=f"{feature.name.replace('`', '')[:32]}-{case.name}")
        for feature in FEATURES
        for outcome in [feature.cells.split()[COLUMNS.index(column)]]
        if not outcomes or outcome in outcomes
        for case in feature.cases
    ]
