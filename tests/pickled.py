"""What a loaded pickle must still say and do, as plain values."""

import numpy as np

import widelimit as wl
from widelimit import layers

X = np.array([[1.0, 1.0, 1.0], [1.0, -1.0, 0.5], [-0.5, 2.0, 0.0], [0.0, 1.0, -1.0]])
IMAGES = np.sin(np.arange(3 * 4 * 6 * 2.0)).reshape(3, 4, 6, 2)


def behaviour(loaded):
    """The object's fields, and what it computes on fixed inputs."""
    found = {"type": type(loaded).__name__}
    if hasattr(loaded, "to_dict"):
        found["fields"] = loaded.to_dict()
    net = getattr(loaded, "net", loaded)
    x = IMAGES if isinstance(net, layers.Sequential) else X
    if isinstance(loaded, wl.Activation):
        found["values"] = [loaded(X).tolist(), loaded.derivative(X).tolist()]
        loaded = wl.MLP([8], activation=loaded)
    if isinstance(loaded, wl.MLP | layers.Sequential):
        found["kernels"] = wl.kernels(loaded, x).to_dict()
    elif isinstance(loaded, wl.Posterior):
        found["prediction"] = loaded.predict(x / 2, full_covariance=True).to_dict()
    elif isinstance(loaded, wl.GradientFlow):
        found["predictions"] = [loaded.predict(x / 2, time=t).to_dict() for t in (3, np.inf)]
    elif found["type"] == "NetworkKernel":
        found["kernel"] = loaded(x).tolist()
    elif found["type"] == "NetworkRegressor":
        found["prediction"] = np.array(loaded.predict(x / 2, return_std=True)).tolist()
        found["noise"] = np.asarray(loaded.noise_variance_).tolist()
    elif found["type"] == "NetworkClassifier":
        found["labels"] = loaded.predict(x / 2).tolist()
        found["scores"] = loaded.decision_function(x / 2).tolist()
        found["probabilities"] = loaded.predict_proba(x / 2).tolist()
    return found
