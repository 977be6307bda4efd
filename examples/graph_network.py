"""A graph network tells random graphs with a few hubs from those without, at equal density."""

import numpy as np

from widelimit import layers
from widelimit.sklearn import NetworkClassifier

GRAPHS, NODES = 400, 20
rng = np.random.default_rng(0)
has_hubs = rng.random(GRAPHS) < 0.5
appeal = np.where(has_hubs[:, None] & (np.arange(NODES) < 3), 2.5, 1.0)
appeal /= appeal.mean(axis=1, keepdims=True)
edges = np.triu(rng.random((GRAPHS, NODES, NODES)) < 0.2 * appeal[:, None] * appeal[..., None], 1)
adjacency = edges + edges.mT + np.eye(NODES)
x = layers.graph_inputs(np.ones((GRAPHS, NODES, 1)), adjacency / 5)

step = layers.Aggregate(), layers.Dense(64, bias_variance=0.5), layers.Nonlinearity("relu")
net = layers.Sequential(*step * 2, layers.GlobalAvgPool(), layers.Dense(1, bias_variance=0.5))
classifier = NetworkClassifier(net, kernel="ntk").fit(x[:200], has_hubs[:200])
print(f"Accuracy on 200 other graphs: {classifier.score(x[200:], has_hubs[200:]):.3f}")
