"""`purepen demo`."""

import os
import signal
import sys

import jax
import matplotlib.image
import numpy as np
import pytest
import torch

from purepen._cli import main
from purepen._cli.demo import jax_models, training
from purepen._cli.demo.digits import Digits, frechet
from purepen._cli.demo.settings import OBJECTIVES, Settings
from purepen._cli.demo.torch_gan import TorchGan
from purepen._core.kinds import KINDS

pytestmark = pytest.mark.usefixtures("explicit_devices")


@pytest.fixture(scope="module")
def digits():
    return Digits()


@pytest.fixture
def old_picture(tmp_path):
    path = tmp_path / "demo.png"
    path.write_bytes(b"old")
    yield path
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("backend", "kind"), [("torch", "wgan-gp"), ("jax", "R1+R2")])
def test_training_nears_the_digits_and_writes_a_picture(backend, kind, tmp_path, capsys, device):
    out = tmp_path / "new" / "folder"
    options = ["--backend", backend, "--kind", kind, "--steps", "80", "--device", str(device)]
    assert main(["demo", *options, "--out", str(out)]) == 0
    printed, progress = capsys.readouterr()
    before, after = (float(line.split()[3].rstrip(",")) for line in printed.splitlines()[1:3])
    assert after < before / 3
    assert "80/80" in progress
    assert matplotlib.image.imread(out / "demo.png").shape[:2] == (520, 900)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_takes_a_repeatable_step(kind, digits, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def norms(seed):
        settings = Settings("torch", kind, 1, seed, str(device))
        return training.train(TorchGan(settings), digits.images, settings, lambda: None)[0].median

    assert kind in OBJECTIVES
    assert 0 < norms(0) == norms(0) != norms(1)


@pytest.mark.parametrize(("size", "stride"), [(4, 2), (3, 1)])
def test_the_sliced_convolution_is_a_convolution(size, stride):
    x, weight, bias = torch.randn(2, 3, 8, 8), torch.randn(5, 3, size, size), torch.randn(5)
    layer = weight.permute(2, 3, 1, 0).reshape(-1, 5).numpy(force=True), bias.numpy(force=True)
    found = jax.jit(jax_models.convolution, static_argnums=(2, 3))(
        layer, x.permute(0, 2, 3, 1).numpy(force=True), size, stride
    )
    expected = torch.conv2d(x, weight, bias, stride, 1).permute(0, 2, 3, 1)
    np.testing.assert_allclose(found, expected.cpu(), atol=1e-4)


def test_frechet_distance_of_a_shifted_and_scaled_set():
    x = np.random.default_rng(0).normal(size=(100, 3))
    x -= x.mean(0)
    assert frechet(3 * x + 2, x) == pytest.approx(3 * 2**2 + (3 - 1) ** 2 * x.var(0, ddof=1).sum())


def test_quality_tells_digits_from_noise_and_from_collapse(digits):
    assert digits.quality(digits.images) == pytest.approx((0, 1, 10), abs=1e-5)
    assert digits.quality(digits.images[digits.labels < 2])[1:] == (1, 2)
    assert digits.quality(np.random.default_rng(0).uniform(-1, 1, (200, 8, 8)))[1:] == (0, 0)


@pytest.mark.parametrize("backend", ["torch", "jax"])
@pytest.mark.parametrize("name", ["cuda:99", "abacus", "meta"])
def test_a_missing_device_gets_one_line(backend, name, old_picture, capsys):
    assert main(["demo", "--backend", backend, "--device", name, "--out", str(old_picture.parent)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"cannot use the device {name!r}" in line


@pytest.mark.parametrize(
    ("module", "backend", "extra"),
    [("sklearn", "torch", "demo"), ("psutil", "torch", "demo"), ("optax", "jax", "all")],
)
def test_a_missing_extra_gets_its_install_command(module, backend, extra, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["demo", "--backend", backend]) == 2
    assert f'pip install "purepen[{extra}]"' in capsys.readouterr().err


@pytest.mark.parametrize("out", ["file", "file/below", "taken"])
def test_an_unwritable_folder_is_refused_before_training(out, tmp_path, capsys):
    (tmp_path / "file").touch()
    (tmp_path / "taken" / "demo.png").mkdir(parents=True)
    assert main(["demo", "--out", str(tmp_path / out)]) == 2
    printed, errors = capsys.readouterr()
    assert (printed, errors.count("\n")) == ("", 1)
    assert "cannot write" in errors


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_stops_training(presses, old_picture, monkeypatch, capsys):
    finished = []

    def step(*_):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        finished.append(True)
        return np.ones(4)

    monkeypatch.setattr(TorchGan, "step", step)
    handler = signal.getsignal(signal.SIGINT)
    assert main(["demo", "--out", str(old_picture.parent)]) == 130
    assert len(finished) == 2 - presses
    assert capsys.readouterr().err.endswith("\npurepen: interrupted; nothing was written.\n")
    assert signal.getsignal(signal.SIGINT) is handler


def test_divergence_is_reported(old_picture, monkeypatch, capsys):
    monkeypatch.setattr(TorchGan, "step", lambda *_: np.full(4, np.nan))
    assert main(["demo", "--out", str(old_picture.parent)]) == 2
    assert "diverged at step 1" in capsys.readouterr().err


def test_a_failed_write_keeps_the_old_picture(old_picture, monkeypatch, capsys):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full_disk)
    assert main(["demo", "--steps", "1", "--out", str(old_picture.parent)]) == 2
    assert "No space left on device" in capsys.readouterr().err
