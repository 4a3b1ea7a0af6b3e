"""The device that the suite runs on, the Hypothesis profiles, and the fixtures that every test may use."""

import gc
import os
import sys
from collections.abc import Iterator

import jax
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis.database import DirectoryBasedExampleDatabase

from tests import compiling, float64, inductor
from tests.properties.tally import pytest_terminal_summary  # noqa: F401

# JAX reads this when it first looks for devices. By default it would take most of the GPU from torch.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# Each program runs once on a few numbers, and timing its kernels takes longer than all the rest.
os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"

settings.register_profile(
    "quick",
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    print_blob=True,
    phases=[Phase.explicit, Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "thorough",
    settings.get_profile("quick"),
    max_examples=100,
    derandomize=False,
    database=DirectoryBasedExampleDatabase(".hypothesis/examples"),
    phases=[Phase.explicit, Phase.reuse, Phase.generate, Phase.shrink],
)
settings.load_profile("quick")

collect_ignore = ["jax/two_devices.py", "frameworks/in_keras.py"]  # scripts, which their tests run

SLOW = """
    bridge/jax_to_torch/ bridge/test_placement bridge/torch_to_jax/test_translations
    cli/ docs/ frameworks/ platforms/
    core/promises/ core/test_api.py::test_results_have_the_type core/test_arguments core/test_extra
    core/test_probe core/test_segments
    jax/test_difference jax/test_draws jax/test_libraries jax/test_memory jax/test_meshes
    jax/test_without_torch
    properties/test_closed_forms properties/test_compiled properties/test_functions
    properties/test_invariances properties/test_merged_pass properties/test_purity
    torch/compat/ torch/compiled/ torch/critics/test_options torch/distributed/ torch/forward/test_control
    torch/rules/attention/test_fused torch/rules/attention/test_triton_kernels
    properties/test_same_run_nnx torch/test_devices torch/test_interrupts
"""
"""What `make test` leaves to `make test-slow`: mostly, tests that compile or start processes."""

DEVICE = pytest.StashKey[torch.device]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--device",
        choices=("auto", "cpu", "cuda"),
        default="auto",
        help="where both frameworks compute; auto is cuda if both have a GPU, else cpu",
    )


def pytest_configure(config: pytest.Config) -> None:
    name = config.getoption("--device")
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and _jax_has_gpu() else "cpu"
    elif name == "cuda":
        has_gpu = {"torch": torch.cuda.is_available(), "JAX": _jax_has_gpu()}
        if lacking := [framework for framework, found in has_gpu.items() if not found]:
            raise pytest.UsageError(
                f"--device cuda needs a GPU in both frameworks; found none in {' or '.join(lacking)}. "
                "Install their CUDA builds, or leave the flag out."
            )
    if name == "cuda":
        _use_full_precision()
        config.stash[DEVICE] = torch.device("cuda", torch.cuda.current_device())
        torch.set_default_device(config.stash[DEVICE])
    else:
        jax.config.update("jax_default_device", "cpu")
        config.stash[DEVICE] = torch.device("cpu")


def pytest_report_header(config: pytest.Config) -> str:
    device = config.stash[DEVICE]
    model = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    return f"device: {device}{model}, torch {torch.__version__}, jax {jax.__version__}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(tuple(SLOW.split())):
            item.add_marker("slow")


def pytest_collection_finish() -> None:
    gc.set_threshold(20_000)  # tracing makes many objects, and few cycles
    _freeze_survivors()


def _freeze_survivors() -> None:
    """Many tests collect garbage, which would walk through every import and cache each time."""
    gc.collect()
    gc.freeze()


def _jax_has_gpu() -> bool:
    try:
        return bool(jax.devices("cuda"))
    except RuntimeError:
        return False


def _use_full_precision() -> None:
    """TF32 keeps 10 bits of a float32's 23, and both frameworks use it unasked."""
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="session")
def device(pytestconfig: pytest.Config) -> torch.device:
    """The default device of both frameworks."""
    return pytestconfig.stash[DEVICE]


@pytest.fixture
def explicit_devices(device: torch.device) -> Iterator[None]:
    """As in most programs, tensors go to the CPU unless told otherwise. A default would hide a stray one."""
    if device.type != "cpu":
        torch.set_default_device(None)
    yield
    if device.type != "cpu":
        torch.set_default_device(device)


@pytest.fixture
def default_precision(device: torch.device) -> Iterator[None]:
    """Both frameworks' own flags, under which a GPU uses TF32 for convolutions, and in JAX for matrices."""
    torch.backends.cudnn.allow_tf32 = True
    with jax.default_matmul_precision(None):
        yield
    torch.backends.cudnn.allow_tf32 = device.type != "cuda"


@pytest.fixture
def tf32_matrices() -> Iterator[None]:
    """Let cuBLAS use TF32, as many programs do."""
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture
def exact_kernels(device: torch.device) -> Iterator[None]:
    with float64.exact_kernels(device):
        yield


@pytest.fixture
def x64() -> Iterator[None]:
    """Let JAX keep float64, for this test only."""
    with jax.enable_x64(True):
        yield


@pytest.fixture
def graphs() -> Iterator[list[str]]:
    """The graphs that `compile=True` hands to Inductor, which run uncompiled in this test."""
    with inductor.left_out() as handed:
        yield handed


@pytest.fixture(autouse=True)
def _seed_torch() -> None:
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _forget_accelerate() -> Iterator[None]:
    """It holds a process to its first settings, and refuses others."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="session", autouse=True)
def _compile_quickly() -> Iterator[None]:
    with compiling.quickly():
        yield


@pytest.fixture(scope="module", autouse=True)
def _keep_collections_short() -> Iterator[None]:
    yield
    _freeze_survivors()


@pytest.fixture(scope="module")
def disposable_programs() -> Iterator[None]:
    """Drop what JAX has compiled afterwards: no other test will use it."""
    yield
    jax.clear_caches()
