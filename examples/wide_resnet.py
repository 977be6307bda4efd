"""Classifies digits with an infinitely wide WideResNet, whose groups begin with a projection."""

from sklearn.datasets import load_digits

from widelimit import layers
from widelimit.sklearn import NetworkClassifier

RELU = layers.Nonlinearity("relu")


def conv(channels, stride=1):
    return layers.Conv(channels, 3, stride=stride, weight_variance=2.0, bias_variance=0.01)


def group(blocks, channels, stride):
    def branch(stride=1):
        return layers.Sequential(RELU, conv(channels, stride), RELU, conv(channels))

    projected = layers.Sum(branch(stride), conv(channels, stride))
    return layers.Sequential(projected, *[layers.Residual(branch())] * (blocks - 1))


net = layers.Sequential(
    conv(16),
    group(2, 160, stride=1),
    group(2, 320, stride=2),
    group(2, 640, stride=2),
    RELU,
    layers.GlobalAvgPool(),
    layers.Dense(10),
)

rows, labels = load_digits(return_X_y=True)
images = rows.reshape(-1, 8, 8, 1) / 16
classifier = NetworkClassifier(net).fit(images[:200], labels[:200])
print(f"Accuracy on 200 other digits: {classifier.score(images[200:400], labels[200:400]):.3f}")
