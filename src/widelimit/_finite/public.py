"""Draws at initialisation: of finite networks, of their limit, and of their kernels."""

from typing import Any

from numpy.typing import ArrayLike

from widelimit._finite.subject import network_subject, subject_of
from widelimit._limit.families import arranged, limit_of
from widelimit._networks import Network
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.parallel import Runner
from widelimit._support.streams import Seed, root_stream
from widelimit._torch import TorchModel


def sample(
    net: Network | TorchModel,
    x: ArrayLike,
    draws: int,
    *,
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Array:
    """The outputs of independently initialised finite networks, in their exact law.

    Given the layer below, the units of a Gaussian layer are independent N(0, A), with
    ``A = weight_variance × Sᵀ S / fan_in + bias_variance`` for features S. They are drawn from a
    triangular factor of A whenever that is cheaper than drawing the weights. With one input and a
    positively homogeneous activation, such as ReLU, the cost does not depend on the widths.
    Other weight laws use explicit weights, in bounded batches.

    Parameters
    ----------
    net
        An `MLP`, a `layers.Sequential` or a `TorchModel`.
    x
        Shape (inputs, features), or (inputs, rows, columns, channels) for images. A `TorchModel`
        takes its module's own layout, and also a tuple of arguments or a mapping of keywords.
    draws
        The number of networks.
    rng
        A seed or a NumPy generator. One seed gives one result, whatever the workers.
    workers, executor, progress
        The number of threads, an executor or Dask client to use instead, and a progress bar.

    Returns
    -------
    Shape (draws, inputs, outputs). Equal inputs have exactly equal outputs, except under dropout
    and in a `TorchModel`.
    """
    subject = subject_of(net, x, Runner(workers, executor, progress))
    return subject.draw("outputs", checks.integer(draws, "draws"), root_stream(rng))


def sample_limit(
    net: Network | TorchModel,
    x: ArrayLike,
    draws: int,
    *,
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Array:
    """Draws from the infinite-width limit: each output is N(0, K), K = ``nngp(net, x)``.

    K may be singular: the draws then lie in its range, and no jitter is added.
    The arguments are those of `sample`. The modules of a `TorchModel` must convert.

    Returns
    -------
    Shape (draws, inputs, outputs). Equal inputs have exactly equal outputs.
    """
    limit, layout = limit_of(net, x)
    subject = network_subject(limit, arranged(layout, x), Runner(workers, executor, progress))
    return subject.draw_limit(checks.integer(draws, "draws"), root_stream(rng))


def sample_kernels(
    net: Network | TorchModel,
    x: ArrayLike,
    draws: int,
    *,
    kind: str = "nngp",
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Array:
    """The kernels of independently initialised finite networks. They tend to `nngp` or to `ntk`.

    Parameters
    ----------
    net, x, draws, rng, workers, executor, progress
        As for `sample`.
    kind
        "nngp" is the covariance of an output unit, given the features S that the last affine layer
        reads: ``weight_variance × S Sᵀ / fan_in + bias_variance``. For a `TorchModel` that layer is
        the `nn.Linear` that gives the outputs. Its weights and biases are taken as centred and
        independent, with their mean squares over all draws as their variances. If the outputs are
        not those of such a layer, or its weights are tied to another's or are plainly not centred
        and independent, the kernel is the mean product of the outputs. That varies more.

        "ntk" is each network's NTK in its own parameterization, averaged over its outputs. It
        needs PyTorch unless the network is a plain stack of dense layers.

    Returns
    -------
    Shape (draws, inputs, inputs).
    """
    kind, draws = checks.one_of(kind, "kind", ("nngp", "ntk")), checks.integer(draws, "draws")
    subject = subject_of(net, x, Runner(workers, executor, progress))
    return subject.draw(kind, draws, root_stream(rng))
