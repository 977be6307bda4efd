"""Both kernels of converted modules, against autograd on real initialisations."""

import numpy as np
import pytest
from scipy import stats

import widelimit as wl

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

pytestmark = pytest.mark.filterwarnings("ignore:With these laws")
W, OUTPUTS = 96, 32


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def head(width=W):
    return nn.Linear(width, OUTPUTS)


def perceptron():
    return Net(
        lambda m, x: m.c(F.relu(m.b(m.a(x).relu()))), a=nn.Linear(5, W), b=nn.Linear(W, W), c=head()
    )


def frozen_and_bias_free():
    first, middle = nn.Linear(5, W).requires_grad_(False), nn.Linear(W, W, bias=False)
    return nn.Sequential(first, nn.Tanh(), middle, nn.Dropout(), nn.Tanh(), head()).eval()


def kaiming_with_zero_biases():
    module = nn.Sequential(nn.Linear(5, W), nn.LeakyReLU(0.2), nn.Linear(W, W), nn.SELU(), head())
    for layer in module[::2]:
        nn.init.kaiming_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
    return module


def pre_norm_residual():
    def forward(m, x):
        x = m.a(x)
        return m.c(m.norm(x + m.block(x) / 2))

    block = nn.Sequential(nn.LayerNorm(W), nn.Linear(W, W), nn.GELU(), nn.Linear(W, W))
    return Net(forward, a=nn.Linear(5, W), block=block, norm=nn.LayerNorm(W), c=head())


def gated():
    def forward(m, x):
        value, gate = m.a(x).chunk(2, dim=-1)
        return m.c(value * F.silu(gate))

    return Net(forward, a=nn.Linear(5, 2 * W), c=head())


def lenet():
    def forward(m, x):
        x = F.avg_pool2d(torch.tanh(m.a(x)), 2)
        return m.c(m.b(x).relu_().view(x.size(0), -1))

    return Net(forward, a=nn.Conv2d(3, W, 3), b=nn.Conv2d(W, 32, 2), c=head(32 * 4))


def wide_resnet():
    def forward(m, x):
        x = F.relu(m.norm(m.a(x)))
        out = m.b(x)
        out += m.shortcut(x)
        return m.c(F.relu(out).mean((2, 3)))

    return Net(
        forward,
        a=nn.Conv2d(3, 48, 3, padding=1, bias=False),
        norm=nn.BatchNorm2d(48),
        b=nn.Conv2d(48, W, 3, stride=2, padding=1),
        shortcut=nn.Conv2d(48, W, 1, stride=2),
        c=head(),
    ).eval()


def inception():
    return Net(
        lambda m, x: m.c(m.pool(F.relu(torch.cat([m.a(x), m.b(x)], 1))).flatten(1)),
        a=nn.Conv2d(3, 64, 3, padding=1),
        b=nn.Conv2d(3, 32, 5, padding=2),
        pool=nn.AdaptiveAvgPool2d(1),
        c=head(),
    )


def dilated_sequence():
    return Net(
        lambda m, x: m.c(m.b(m.a(x.transpose(1, 2)).relu()).relu()[:, :, 2]),
        a=nn.Conv1d(6, W, 3, padding="same"),
        b=nn.Conv1d(W, W, 2, dilation=2),
        c=head(),
    )


def upsampling():
    first = nn.Conv1d(6, W, 3)
    up = nn.ConvTranspose1d(W, 64, 3, stride=2, padding=1, output_padding=1)
    return nn.Sequential(first, nn.ReLU(), up, nn.ReLU(), nn.Flatten(), head(64 * 6))


def volumes():
    pool = nn.AvgPool3d(2, padding=1, count_include_pad=False)
    return nn.Sequential(nn.Conv3d(3, W, 2), nn.ReLU(), pool, nn.Flatten(), head(W * 8))


def tokens_with_positions():
    return Net(
        lambda m, x: m.c(torch.tanh(m.a(x) + m.positions).sum(1)),
        a=nn.Linear(48, W),  # Over few features, a sum with uniform weights is far from Gaussian.
        positions=nn.Parameter(0.5 * torch.randn(1, 4, W)),
        c=head(),
    )


def skips_that_cross():
    def forward(m, x):
        first = m.a(x)
        second = m.b(first.relu())
        return m.c(torch.cat([(first + m.d(second.tanh())).relu(), second.relu()], dim=1))

    return Net(forward, a=nn.Linear(5, W), b=nn.Linear(W, W), d=nn.Linear(W, W), c=head(2 * W))


MODULES = [  # With the shape of an input, and the axis of its channels.
    (perceptron, (5,), -1),
    (frozen_and_bias_free, (5,), -1),
    (kaiming_with_zero_biases, (5,), -1),
    (pre_norm_residual, (5,), -1),
    (gated, (5,), -1),
    (skips_that_cross, (5,), -1),
    (lenet, (3, 8, 8), 1),
    (wide_resnet, (3, 4, 4), 1),
    (inception, (3, 4, 4), 1),
    (dilated_sequence, (7, 6), -1),
    (upsampling, (6, 5), 1),
    (volumes, (3, 3, 3, 3), 1),
    (tokens_with_positions, (4, 48), -1),
]


def own_kernels(module, x):
    """The covariance of the outputs, and the NTK along a random unit vector of outputs."""
    outputs, trained = module(x), [each for each in module.parameters() if each.requires_grad]
    along = outputs @ F.normalize(torch.randn(outputs.shape[1]), dim=0)
    gradients = (torch.autograd.grad(each, trained, retain_graph=True) for each in along)
    rows = torch.stack([torch.cat([part.flatten() for part in each]) for each in gradients])
    return torch.stack([outputs @ outputs.T / outputs.shape[1], rows @ rows.T]).detach().numpy()


def deviations(build, shape, axis, draws=120, conversions=10):
    """In standard errors, as (2 kernels, inputs, inputs), with both means."""
    x = torch.randn(2, *shape) + 0.5
    theirs = np.array([own_kernels(build(), x) for _ in range(draws)])
    # Measured variances are noisy, so conversions are averaged too.
    nets = [wl.from_torch(build(), quiet=True) for _ in range(conversions)]
    ours = np.array([[f(net, x.movedim(axis, -1)) for f in (wl.nngp, wl.ntk)] for net in nets])
    means = ours.mean(axis=0), theirs.mean(axis=0)
    return np.abs(means[0] - means[1]) / np.hypot(stats.sem(ours), stats.sem(theirs)), *means


@pytest.mark.parametrize(("build", "shape", "axis"), MODULES, ids=[m[0].__name__ for m in MODULES])
def test_both_kernels_are_the_modules(build, shape, axis):
    assert deviations(build, shape, axis)[0].max() < 4


def test_a_zero_last_layer_leaves_only_its_own_gradients():
    def build():
        module = perceptron()
        for each in module.c.parameters():
            nn.init.zeros_(each)
        return module

    with np.errstate(invalid="ignore"):
        scores, ours, _ = deviations(build, (5,), -1)
    assert not ours[0].any()
    assert scores[1].max() < 4


def test_the_ntk_parameterization_is_an_option():
    module, x = frozen_and_bias_free(), torch.randn(3, 5)
    net = wl.from_torch(module, parameterization="ntk", quiet=True)
    settings = {
        name: getattr(net, name) for name in ("weight_variance", "bias_variance", "weights")
    }
    assert net == wl.MLP([W, W], outputs=OUTPUTS, activation="tanh", **settings)
    np.testing.assert_allclose(wl.nngp(net, x), wl.nngp(wl.from_torch(module, quiet=True), x))


def descents(steps, rate, draws):
    """The limits' mean outputs after training, the modules' outputs, and the targets."""
    x, y = torch.randn(6, 10), torch.randn(6, 1)
    tests, ours, theirs = torch.cat([x, torch.randn(3, 10)]), [], []
    for _ in range(draws):
        module = nn.Sequential(nn.Linear(10, 1024), nn.ReLU(), nn.Linear(1024, 1))
        if len(ours) < 4:
            flow = wl.gradient_flow(wl.from_torch(module, quiet=True), x, y, learning_rate=rate)
            ours.append(flow.predict(tests, time=steps).mean)
        optimizer = torch.optim.SGD(module.parameters(), lr=rate)
        for _ in range(steps):
            optimizer.zero_grad()
            (F.mse_loss(module(x), y) / 2).backward()
            optimizer.step()
        theirs.append(module(tests).detach().numpy())
    return np.array(ours), np.array(theirs), y.numpy()


def test_gradient_flow_follows_gradient_descent():
    ours, theirs, y = descents(steps=40, rate=0.001, draws=40)
    error = np.hypot(stats.sem(ours), stats.sem(theirs))
    assert (np.abs(ours.mean(axis=0) - theirs.mean(axis=0)) < 4 * error).all()
    # Training is under way, and far from done.
    assert 0.01 < np.mean((ours[:, : len(y)] - y) ** 2) / np.mean(y**2) < 0.5


def test_a_lost_gradient_is_refused_even_if_only_some_rows_meet_it():
    class Stale(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1)
            self.doubled = self.layer.weight * 2

        def forward(self, x):
            return x @ self.doubled if (x == 3).any() else self.layer(x)

    with pytest.raises(wl.InputError, match="cannot be followed"):
        wl.empirical_ntk(Stale(), np.arange(12.0)[[0, 1, 2, 4, 5, 6, 7, 8, 9, 3, 10, 11], None])
