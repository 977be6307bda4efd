"""Pickles name no private module, and those that do, from earlier versions, still open."""

import copyreg
import io
import pickle

import numpy as np
import pytest

import widelimit as wl
import widelimit.compat as nt
from widelimit.compat import predict, stax

X = np.random.default_rng(0).standard_normal((2, 3, 4))
MODEL = init_fn, apply_fn, kernel_fn = stax.serial(
    stax.repeat(stax.serial(stax.Dense(4), stax.Gelu(approximate=True)), 2),
    stax.FanOut(2),
    stax.parallel(stax.Conv(4, (2,), padding="SAME"), stax.Identity()),
    stax.FanInSum(),
    stax.GlobalSelfAttention(2, 2, 2, 2, pos_emb_type="SUM", pos_emb_decay_fn=np.logical_not),
    stax.Flatten(),
)


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert not (module.startswith("widelimit") and "._" in module), (module, name)
        return super().find_class(module, name)


def restored(value):
    pickler = pickle.Pickler(stream := io.BytesIO())
    # Dask, once imported, takes over the pickling of every error.
    table = copyreg.dispatch_table.items()
    pickler.dispatch_table = {kind: how for kind, how in table if not issubclass(kind, Exception)}
    pickler.dump(value)
    return PublicOnly(io.BytesIO(stream.getvalue())).load()


def test_a_model_and_what_is_made_of_it():
    init, apply, kernel = model = restored(MODEL)
    expected = kernel_fn(X)
    assert (apply(init(0, X.shape)[1], X) == apply_fn(init_fn(0, X.shape)[1], X)).all()
    assert (restored(stax.serial(model)[2](X)).ntk == expected.ntk).all()
    assert (restored(kernel(X, None, ("ntk",))).ntk == expected.ntk).all()
    assert restored(kernel.network) == kernel_fn.network
    sampled_fn = nt.monte_carlo_kernel_fn(init_fn, apply_fn, 0, 1)
    assert (restored(sampled_fn)(X, None, "nngp") == sampled_fn(X, None, "nngp")).all()
    prediction = predict.gp_inference(expected, X[:, 0], 0.1)(None, expected, expected)
    assert (restored(prediction).ntk.mean == prediction.ntk.mean).all()


def test_constructors_and_errors():
    assert all(restored(getattr(stax, name)) is getattr(stax, name) for name in stax.__all__)
    with pytest.raises(NotImplementedError) as caught:
        stax.Dense(1, s=2)
    assert type(restored(caught.value)) is caught.type


def test_modules_and_converted_networks():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = wl.to_torch(kernel_fn.network, X, rng=0)
    assert torch.equal(restored(module)(X), module(X))
    nn = torch.nn
    module = nn.Sequential(nn.Linear(4, 8), nn.Mish(), nn.Flatten(), nn.Linear(24, 1))
    net = wl.from_torch(module, example=X, quiet=True)
    assert restored(net) == net


@pytest.mark.parametrize(
    ("old_name", "expected"),
    [
        ("_combinators.FanOut", stax.FanOut),
        ("_layers.Dense", stax.Dense),
        ("_layers._Affine", type(stax.Dense(1)[0].model)),
        ("_layers._Aggregate", type(stax.Aggregate()[0].model)),
        ("_layers._Dropout", type(stax.Dropout(0.5)[0].model)),
        ("_nonlinearities.Gaussian", stax.Gaussian),
        ("_nonlinearities._Approximated", type(stax.Gelu(approximate=True)[0].model)),
        ("_training.Gaussian", predict.Gaussian),
    ],
)
def test_the_names_in_earlier_pickles_are_found(old_name, expected):
    module, name = old_name.split(".")
    assert pickle.loads(f"cwidelimit.compat.{module}\n{name}\n.".encode()) is expected
