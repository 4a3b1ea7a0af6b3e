"""Every script under examples/ runs, and does what it says."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

from examples import (
    conditional_digits,
    dirac,
    dp_clipping,
    flax_optax,
    force_field,
    gaussians,
    lazy_regularisation,
    signed_distance,
    torch_loop,
)

EXAMPLES = Path(__file__).parents[2] / "examples"


def assert_learnt_the_centre(points):
    """The generators start around the origin, 2.2 away."""
    np.testing.assert_allclose(np.mean(points.tolist(), 0), [2, -1], atol=0.3)


def output_of(*arguments, cwd):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("gamma", [0.0, 0.3, 0.7, 1.0, 2.0, 10.0])
def test_dirac_eigenvalues_match_the_closed_form(gamma):
    # At the double root, an error in the Jacobian moves the eigenvalues by its square root.
    tolerance = 1e-5 if gamma == 1 else 1e-9
    np.testing.assert_allclose(dirac.eigenvalues(gamma), dirac.closed_form(gamma), rtol=0, atol=tolerance)


def test_dirac_spirals_out_without_the_penalty_and_converges_with_it(tmp_path):
    distances = {gamma: path.norm(dim=1) for gamma, path in dirac.main(tmp_path / "dirac.png").items()}
    assert (distances[0].diff() > 0).all()
    assert distances[0.3][-1] < 1e-3
    assert distances[1][-1] < 1e-12
    assert (tmp_path / "dirac.png").read_bytes().startswith(b"\x89PNG")


def test_gaussians_are_counted_by_mode():
    rng = np.random.default_rng(0)
    points = np.repeat(gaussians.CENTRES[:4], 1000, 0) + gaussians.SIGMA * rng.normal(size=(4000, 2))
    within_three_sigma = 1 - np.exp(-9 / 2)
    np.testing.assert_allclose(gaussians.shares(points), [within_three_sigma / 4] * 4 + [0] * 4, atol=3e-3)


@pytest.mark.parametrize(("name", "steps"), [("WGAN-GP", 600), ("R3GAN", 1500)])
def test_a_short_run_gathers_points_at_all_eight_gaussians(name, steps, tmp_path):
    methods = {name: gaussians.METHODS[name]._replace(steps=steps)}
    (points,) = gaussians.main(tmp_path / "gaussians.png", methods, seeds=1)
    shares = gaussians.shares(points, radius=0.3)
    assert shares.min() > 0.04
    assert shares.sum() > 0.6
    assert (tmp_path / "gaussians.png").read_bytes().startswith(b"\x89PNG")


def test_the_true_distance_is_signed_and_grows_along_the_normals():
    angles = torch.linspace(0, 6, 50)
    for offset in (-0.05, 0.05):
        points = signed_distance.outline(angles) + offset * signed_distance.outward_normals(angles)
        np.testing.assert_allclose(signed_distance.true_distance(points).tolist(), offset, atol=1e-3)
    assert signed_distance.true_distance(torch.zeros(1, 2)).item() == pytest.approx(-0.45, abs=1e-3)


def test_a_short_fit_nears_the_true_distance(tmp_path):
    field = signed_distance.main(tmp_path / "field.png", steps=800)
    points = 2 * torch.rand(4000, 2) - 1
    error = (field(points) - signed_distance.true_distance(points)).abs()
    # The mean is 0.008. Without the eikonal term it is 0.024, and without either of the others above 0.1.
    assert error.mean() < 0.015
    assert error.max() < 0.13
    assert (tmp_path / "field.png").read_bytes().startswith(b"\x89PNG")


def test_a_short_run_draws_the_digits_asked_for(tmp_path):
    gan = conditional_digits.main(tmp_path / "digits.png", steps=700)
    pixels, digits = load_digits(return_X_y=True)
    real, labels = pixels / 8 - 1, np.arange(1000) % 10
    generated = np.array(gan.generate(torch.tensor(labels)).tolist())
    assert KNeighborsClassifier().fit(real, digits).score(generated, labels) > 0.85
    for digit in range(10):
        assert generated[labels == digit].std(0).mean() > 0.4 * real[digits == digit].std(0).mean()

    # The embedding starts at zero and learns only through `args`; the classifier only through `extra`.
    assert gan.embedding.weight.norm(dim=1).min() > 0.1
    output = gan.critic(torch.tensor(real, dtype=torch.float32), gan.embedding(torch.tensor(digits)))
    assert np.mean(output["classes"].argmax(1).tolist() == digits) > 0.95
    assert (tmp_path / "digits.png").read_bytes().startswith(b"\x89PNG")


def test_distillation_beats_the_teacher_in_one_step(tmp_path):
    # In its own process, since diffusers and peft change the logging and take long to import.
    run = f"import runpy; runpy.run_path({str(EXAMPLES / 'distillation.py')!r})['main'](300, 100)"
    teacher, student = map(float, re.findall(r"\d+\.\d+", output_of("-c", run, cwd=tmp_path)))
    assert student < 0.8 * teacher


def test_a_force_field_learns_energy_forces_and_stress_on_two_compilations(graphs):
    assert max(force_field.main(steps=300).values()) < 0.1
    assert len(graphs) == 2


@pytest.mark.parametrize("example", [torch_loop, flax_optax, dp_clipping], ids=lambda module: module.__name__)
def test_recipe_learns_its_data(example):
    assert_learnt_the_centre(example.main())


def test_lightning_learns_its_data(tmp_path):
    # In its own process, since Lightning changes logging, signal handlers and the environment.
    output = output_of(EXAMPLES / "lightning_module.py", cwd=tmp_path)
    assert_learnt_the_centre(np.array([re.findall(r"-?\d+\.\d+", output.splitlines()[-1])], float))


def test_lazy_regularisation_learns_its_data_and_tracks_the_path_length():
    images, mean_length = lazy_regularisation.main()
    assert (images.mean(0) - 1).abs().max() < 0.3
    assert 0 < mean_length < 1
    assert not mean_length.requires_grad


def test_clipping_bounds_what_one_sample_adds():
    torch.manual_seed(0)
    critic = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    real, fake = torch.randn(2, 16, 2)
    real[0], fake[0] = 1e3, 1e3
    whole, rest = (dp_clipping.clipped_sum(critic, real[start:], fake[start:]) for start in (0, 1))
    added = torch.cat([(whole[name] - rest[name]).flatten() for name in whole])
    assert added.norm().item() == pytest.approx(dp_clipping.CLIP, rel=1e-4)


def torchrun(script, *arguments, cwd):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    return output_of(*launch.split(), EXAMPLES / script, *arguments, cwd=cwd)


@pytest.mark.parametrize("pretrained", [False, pytest.param(True, marks=pytest.mark.download)])
def test_a_sharded_transformer_lowers_its_total(pretrained, tmp_path, monkeypatch):
    from transformers import Dinov2Config, Dinov2Model

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    config = Dinov2Config(hidden_size=48, num_hidden_layers=3, num_attention_heads=2, image_size=56)
    Dinov2Model(config).save_pretrained(tmp_path)
    output = torchrun("transformer_fsdp.py", *([] if pretrained else [tmp_path]), cwd=tmp_path)
    totals = list(map(float, re.findall(r"total (\S+)", output)))
    assert len(totals) == 4
    assert totals[-1] < totals[0]


def test_torchrun_matches_one_process(tmp_path):
    output = torchrun("torchrun_ddp.py", cwd=tmp_path)
    moved, differs = map(float, re.findall(r" by (\S+)", output))
    assert moved > 0.01
    assert differs < 1e-6
