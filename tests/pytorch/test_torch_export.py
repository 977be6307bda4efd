"""`to_torch`, and `empirical_ntk`."""

import copy
import pickle

import numpy as np
import pytest
from bodies import assert_mean_is, build, every_body, explicit_outputs
from cases import assert_agrees

import widelimit as wl
from widelimit import layers
from widelimit._finite.sampling.stack import as_stack
from widelimit._networks.attention import MECHANISMS
from widelimit._networks.graph import lower
from widelimit._networks.graph.forward import draw_parameters
from widelimit._torch.running import jacobians, tangent

torch = pytest.importorskip("torch")
nn = torch.nn

from widelimit._torch.writing import FiniteNetwork  # noqa: E402

X = np.array([[1.0, 0.5, -1.0], [0.3, 2.0, 0.1], [-1.0, 1.0, 1.0], [0.2, 0.1, -0.7]])


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """Small products are slower on several threads, and far slower on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def assert_matches_numpy(net, x, rng, monkeypatch):
    graph = lower(net, x.shape[1:], keep_positions=True)
    parameters = [draw_parameters(node.op, node, 1, rng) for node in graph.nodes]
    seeds = iter([each for each in parameters if isinstance(each, int)])

    def same_mask(values, rate, training):
        kept = np.random.default_rng(next(seeds)).random(values.shape) >= rate
        return values * torch.tensor(kept) / (1 - rate)

    monkeypatch.setattr(nn.functional, "dropout", same_mask)
    found = FiniteNetwork(graph, x.shape[1:], parameters)(x).detach().numpy()
    assert_agrees(found, explicit_outputs(graph, parameters, x)[0], 1e-12)


@every_body
def test_the_module_computes_what_numpy_does(net, x, rng, monkeypatch):
    assert_matches_numpy(net, x, rng, monkeypatch)


@pytest.mark.parametrize(
    "layer",
    [
        layers.Conv(2, (7, 2), padding="circular", stride=(1, 3), dilation=(1, 2)),
        layers.Conv(2, 2, padding=(3, 0), stride=3),
        layers.ConvTranspose(2, 3, stride=2, padding=1, output_padding=1, dilation=2),
        layers.ConvTranspose(2, 2, stride=3, padding="valid"),
        layers.AvgPool(3, stride=2, padding="circular"),
        layers.Scale(3, trainable="biases"),
        layers.Sequential(layers.Scale(1e-140), layers.Scale(1e-140), layers.LayerNorm(eps=0)),
        layers.Sequential(layers.Scale(0), layers.LayerNorm(eps=0)),
        layers.PositionalEmbedding(5),
        *(layers.SelfAttention(5, heads=2, mechanism=name) for name in MECHANISMS),
    ],
)
def test_unusual_settings(layer, rng, monkeypatch):
    net = layers.Sequential(layers.Dense(5), layer)
    assert_matches_numpy(net, rng.normal(size=(2, 4, 5, 2)), rng, monkeypatch)


@every_body
def test_the_modules_ntks_tend_to_the_limit(net, x):
    net = layers.Sequential(*net.layers[:-1], layers.Dense(1, weight_variance=2, bias_variance=0.1))
    assert_mean_is(wl.sample_kernels(net, x, 40, kind="ntk", rng=0), wl.ntk(net, x))


@pytest.mark.parametrize(
    "options",
    [
        {"activation": wl.custom_activation(np.arctan), "trainable": [True, False, "biases"]},
        {"parameterization": "standard", "bias_variance": 0, "weight_variance": [1, 0.5, 2]},
    ],
)
def test_autograd_agrees_with_the_backward_pass_of_a_stack(options, rng):
    graph = lower(wl.MLP([5, 4], outputs=3, **{"bias_variance": 0.3} | options), (3,))
    stack = as_stack(graph)
    parameters = stack.draw(1, rng)
    module = FiniteNetwork(graph, (3,), [each for layer in parameters for each in (None, layer)])
    expected = stack.tangent_kernels(parameters, stack.forward(parameters, X))[0]
    assert_agrees(wl.empirical_ntk(module, X), expected, 1e-12)
    assert jacobians.plan_for(module, X).method == "vectorised"


def test_gradient_descent_follows_the_flow():
    net, y = wl.MLP([1000], activation="erf", bias_variance=0.2), np.array([1.0, -1.0, 0.5])
    changes = []
    for seed in range(20):
        module = wl.to_torch(net, X, rng=seed)
        optimiser = torch.optim.SGD(module.parameters(), lr=0.01)
        start = module(X).detach()  # The flow's mean is that of a network which starts at 0.
        for _ in range(50):
            optimiser.zero_grad()
            ((module(X) - start)[:3, 0] - torch.tensor(y)).square().mean().div(2).backward()
            optimiser.step()
        changes.append((module(X) - start).detach().numpy()[:, 0])
    flow = wl.gradient_flow(net, X[:3], y, learning_rate=0.01)
    assert_mean_is(np.array(changes), flow.predict(X, time=50).mean)


def test_it_is_an_ordinary_module():
    net, x = build("transformer")
    state = torch.get_rng_state()
    module, other = wl.to_torch(net, x, rng=0), wl.to_torch(net, x, rng=1)
    assert torch.equal(state, torch.get_rng_state()) and not torch.equal(module(x), other(x))
    other.load_state_dict(module.state_dict())
    copies = pickle.loads(pickle.dumps(module)), copy.deepcopy(module), wl.to_torch(net, x, rng=0)
    assert all(torch.equal(each(x), module(x)) for each in (other, *copies))
    assert other.float()(x[:1]).dtype == torch.float32 and "Attend(heads=2" in repr(module)
    with pytest.raises(wl.InputError, match="channels last"):
        module(x.mT)
    with pytest.raises(wl.ResourceError):
        wl.to_torch(wl.MLP([10**7] * 2), X)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(*middle):
    return nn.Sequential(nn.Linear(3, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


def tied():
    module = around(nn.Linear(6, 6), nn.Linear(6, 6))
    module[2].weight = module[1].weight
    module[0].bias.requires_grad = False
    module[0].spare = nn.Parameter(torch.ones(()))
    return module


def gradients(module, x):
    outputs = module(torch.tensor(x))
    parameters = [each for each in module.parameters() if each.requires_grad]
    options = {"retain_graph": True, "allow_unused": True}
    rows = (torch.autograd.grad(each, parameters, **options) for each in outputs.flatten())
    flat = [torch.cat([each.flatten() for each in row if each is not None]) for row in rows]
    return torch.stack(flat).reshape(len(x), -1).numpy() / np.sqrt(outputs[0].numel())


MODULES = {
    "plain": (around, "vectorised"),
    "tied, frozen and unused": (tied, "vectorised"),
    "in place": (lambda: nn.Sequential(nn.ReLU(inplace=True), around()), "vectorised"),
    "evaluation mode": (lambda: around(nn.BatchNorm1d(6), nn.Dropout()).eval(), "vectorised"),
    "branch": (lambda: around(Function(lambda z: z if z.max() < 1e9 else -z)), "singly"),
    "batch norm": (lambda: around(nn.BatchNorm1d(6)), "together"),
    "own coupling": (lambda: around(Function(lambda z: z - z.mean(0))), "together"),
    "dropout": (lambda: around(nn.Dropout()), "together"),
    "spectral norm": (lambda: around(nn.utils.spectral_norm(nn.Linear(6, 6))), "together"),
}


@pytest.mark.parametrize("entries", [1, 250, tangent.BLOCK_ENTRIES])
@pytest.mark.parametrize(("make", "method"), MODULES.values(), ids=MODULES)
def test_empirical_ntk_is_the_product_of_gradients(make, method, entries, monkeypatch):
    monkeypatch.setattr(tangent, "BLOCK_ENTRIES", entries)
    module, x, x2 = make(), X.copy(), 0.5 - X[:3]
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    square, across = wl.empirical_ntk(module, x), wl.empirical_ntk(module, x, x2)
    assert torch.equal(state, torch.get_rng_state()) and (x == X).all()
    for name, values in module.state_dict().items():
        assert values.dtype == before[name].dtype and torch.equal(values, before[name])
    assert all(each.grad is None for each in module.parameters())
    left, right = gradients(module.double(), x), gradients(module, x2)
    assert_agrees(square, left @ left.T, 1e-12)
    assert_agrees(across, left @ right.T, 1e-12)
    assert (square == square.T).all() and jacobians.plan_for(module, x).method == method


def test_empirical_ntk_of_token_ids_whatever_the_grad_mode():
    module, ids = nn.Embedding(5, 3), [4, 0, 4]
    with torch.inference_mode():
        assert_agrees(wl.empirical_ntk(module, ids), np.equal.outer(ids, ids), 1e-15)
    assert not wl.empirical_ntk(module.requires_grad_(False), ids).any()


def test_empirical_ntk_refuses():
    for module, x, error, words in (
        (wl.MLP([3]), X, wl.InputError, "to_torch"),
        (nn.LazyLinear(3), X, wl.InputError, "lazy"),
        (around(), X.T, wl.InputError, "own layout"),
        (around(Function(lambda z: (0 * z).sqrt())), X, wl.FloatRangeError, "gradients"),
        (around(), np.ones((10**6, 3)), wl.ResourceError, "memory"),
    ):
        with pytest.raises(error, match=words):
            wl.empirical_ntk(module, x)
