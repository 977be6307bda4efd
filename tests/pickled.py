"""What a loaded pickle must still say and do, as plain values."""

import numpy as np

import widelimit as wl
from widelimit import layers

X = np.array([[1.0, 1.0, 1.0], [1.0, -1.0, 0.5], [-0.5, 2.0, 0.0], [0.0, 1.0, -1.0]])
IMAGES = np.sin(np.arange(3 * 4 * 6 * 2.0)).reshape(3, 4, 6, 2)
GRAPHS = layers.graph_inputs(IMAGES[:, :, 0], np.ones((3, 4, 4)) - np.eye(4))


def inputs_for(net):
    if isinstance(net, layers.Sequential) and "Aggregate" in repr(net):
        return GRAPHS
    return IMAGES if isinstance(net, layers.Sequential) and "Conv" in repr(net) else X


def behaviour(loaded):
    """The object's fields, and what it computes on fixed inputs."""
    found = {"type": type(loaded).__name__}
    if hasattr(loaded, "to_dict"):
        found["fields"] = loaded.to_dict()
    x = inputs_for(getattr(loaded, "net", loaded))
    if isinstance(loaded, wl.Activation):
        found["values"] = [loaded(X).tolist(), loaded.derivative(X).tolist()]
        loaded = wl.MLP([8], activation=loaded)
    if isinstance(loaded, wl.MLP | layers.Sequential):
        found["kernels"] = wl.kernels(loaded, x).to_dict()
    elif isinstance(loaded, wl.Posterior):
        found["prediction"] = loaded.predict(x / 2, full_covariance=True).to_dict()
    elif isinstance(loaded, wl.GradientFlow):
        found["predictions"] = [loaded.predict(x / 2, time=t).to_dict() for t in (3, np.inf)]
    elif isinstance(loaded, wl.FinitePosterior):
        found["prediction"] = loaded.predict(x / 2).to_dict()
    elif isinstance(loaded, wl.TransportMap):
        found["quantiles"] = loaded.quantile([0.6, 0.999]).tolist()
    elif found["type"] == "FiniteNetwork":
        found["outputs"] = loaded(IMAGES).tolist()
    elif isinstance(loaded, wl.TorchModel):
        found["shape"] = list(wl.sample(loaded, x, 2, rng=0).shape)
    elif found["type"] == "NetworkKernel":
        found["kernel"] = loaded(x).tolist()
    elif found["type"] == "NetworkRegressor":
        found["prediction"] = np.array(
            loaded.predict(x / 2, return_std=True, include_noise=False)
        ).tolist()
        found["noise"] = np.asarray(loaded.noise_variance_).tolist()
    elif found["type"] == "NetworkClassifier":
        found["labels"] = loaded.predict(x / 2).tolist()
        found["scores"] = loaded.decision_function(x / 2).tolist()
        found["probabilities"] = loaded.predict_proba(x / 2).tolist()
    return found
