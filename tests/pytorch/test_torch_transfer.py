"""The best learning rate of trainings in PyTorch."""

import math
import subprocess
import sys

import pytest

import widelimit as wl

torch = pytest.importorskip("torch")

STEPS = 5


def train(width, rate):
    """SGD on fresh Gaussian rows, one at a time, for 2,048 linear models whose true weights are 0.

    A step multiplies the expected loss by 1 − 2 rate + rate² (width + 2), which is least at the
    rate 1 / (width + 2).
    """
    weights = torch.randn(2048, width, requires_grad=True)
    start, optimizer = weights.detach().square().sum(), torch.optim.SGD([weights], rate)
    for _ in range(STEPS):
        optimizer.zero_grad()
        ((weights * torch.randn_like(weights)).sum(-1).square().sum() / 2).backward()
        optimizer.step()
    return weights.square().sum() / start


def test_sgd_on_a_linear_model_matches_its_closed_form():
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    found = wl.learning_rate_transfer(train, widths=[8, 16, 32], rates=(1e-4, 10), rng=0)
    assert torch.equal(state, torch.get_rng_state()) and threads == torch.get_num_threads()
    for best in found.best:
        assert best.rate_range[0] < 1 / (best.width + 2) < best.rate_range[1]
    least, most = found.rate_range(128)
    assert least < 1 / 130 < most < 4 * least and found.transfers is False
    assert found.runs[-1].diverged
    torch.manual_seed((run := found.runs[5]).seed)
    assert train(run.width, run.rate).item() == pytest.approx(run.loss, rel=1e-5)


def test_a_step_beyond_float32_has_diverged():
    found = wl.learning_rate_transfer(train, widths=[1, 2], rates=(1e39, 1e40), rng=0)
    assert {run.loss for run in found.runs} == {math.inf}


@pytest.mark.slow
def test_a_training_that_imports_pytorch_itself_is_seeded_from_its_first_run():
    code = """
import widelimit as wl

def train(width, rate):
    import torch
    return torch.rand(())

runs = wl.learning_rate_transfer(train, widths=[1, 2], rates=(0.1, 1), seeds=1).runs
assert len({run.loss for run in runs}) == 2
"""
    subprocess.run([sys.executable, "-c", code], check=True)
