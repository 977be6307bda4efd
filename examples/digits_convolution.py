"""Classify scikit-learn's 8 × 8 digits with infinitely wide convolutional networks.

Needs the extra [sklearn].
"""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from widelimit.layers import AvgPool, Conv, Dense, Flatten, Nonlinearity, Sequential
from widelimit.sklearn import NetworkClassifier

digits = load_digits()
images = digits.images[..., None] / 16  # Channels come last.
x, x_test, y, y_test = train_test_split(
    images, digits.target, train_size=200, test_size=400, stratify=digits.target, random_state=0
)

variances = {"weight_variance": 2.0, "bias_variance": 0.05}
dense = Sequential(Dense(256, **variances), Nonlinearity("relu"))
convolution = Sequential(Conv(64, 3, **variances), Nonlinearity("relu"))
networks = {
    "fully connected": Sequential(Flatten(), dense, dense, Dense(10)),
    "convolutional": Sequential(convolution, convolution, Flatten(), Dense(10)),
    "with pooling": Sequential(convolution, convolution, AvgPool(2), Flatten(), Dense(10)),
}

print(f"Accuracy on {len(x_test)} digits, from {len(x)}:")
for name, net in networks.items():
    print(f"  {name:<16} {NetworkClassifier(net).fit(x, y).score(x_test, y_test):.4f}")
