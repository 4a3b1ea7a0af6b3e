"""How results are compared, and how many examples a property gets. `docs/contributing.md` says why."""

import jax
import numpy as np
import torch
from hypothesis import settings

FLOAT64 = 1e-9
FLOAT32 = 1e-4
DIFFERENCES = 1e-6
SMALLEST_SCALE = 1e-2


def by_profile(quick, thorough):
    return quick if settings.get_current_profile_name() == "quick" else thorough


def examples(quick, thorough=None):
    """How many under each profile. The thorough one takes four times as many, unless it is told."""
    return settings(max_examples=by_profile(quick, thorough or 4 * quick))


def to_numpy(tree):
    """Cloned, since a zero gradient may have no memory, which `numpy` would read as it finds it."""
    return jax.tree.map(
        lambda leaf: leaf.clone().numpy(force=True) if isinstance(leaf, torch.Tensor) else np.asarray(leaf),
        tree,
    )


def errors(actual, expected):
    """Each array's largest error, relative to the largest number under the same key of `expected`."""
    found = {}
    for key, wanted in to_numpy(expected).items():
        got = to_numpy(actual[key])
        assert jax.tree.map(np.shape, got) == jax.tree.map(np.shape, wanted), key
        scale = max([SMALLEST_SCALE, *(np.abs(leaf).max() for leaf in jax.tree.leaves(wanted))])
        for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(wanted), strict=True):
            found[key + jax.tree_util.keystr(path)] = float(np.abs(a - b).max() / scale)
    return found


def assert_agree(actual, expected, tolerance=FLOAT64):
    """A NaN on either side fails."""
    found = errors(actual, expected)
    assert found, "nothing was compared"
    wrong = {name: error for name, error in found.items() if not error <= tolerance}
    assert not wrong, f"relative errors above {tolerance}: {wrong}"


def assert_identical(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, to_numpy(actual), to_numpy(expected))
