"""A sharded batch, chunks and per-sample gradients on two devices equal those on one."""

import subprocess
import sys
from pathlib import Path


def test_shard_map_and_explicit_meshes():
    command = [sys.executable, "-m", "tests.jax.two_devices"]
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=Path(__file__).parents[2])
    assert done.stdout.strip() == "equal", done.stderr[-3000:]
