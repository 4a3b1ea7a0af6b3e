import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(not importlib.util.find_spec("keras"), reason="keras is not installed")
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_weights_and_state_equal_the_hand_written_loops(backend, tmp_path):
    command, root = [sys.executable, "-m", "tests.frameworks.in_keras"], Path(__file__).parents[2]
    environment = os.environ | {"KERAS_BACKEND": backend, "KERAS_HOME": str(tmp_path)}
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=root, env=environment)
    assert done.stdout.strip() == "equal", done.stderr[-3000:]
