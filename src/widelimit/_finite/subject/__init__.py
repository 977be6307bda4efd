"""What a question is asked about: a family of networks, one for each width, on its inputs.

A public function builds a `Subject` from `net` and `x`, and passes it on. No code beyond this door
asks which class `net` has. It asks whether there is a `network`, and what that one's graph is.
"""

from numpy.typing import ArrayLike

from widelimit._finite.subject.modules import ModuleSubject
from widelimit._finite.subject.networks import NetworkSubject, Rows, Subject, network_subject
from widelimit._networks import Network
from widelimit._support.parallel import Runner
from widelimit._torch import TorchModel


def subject_of(net: Network | TorchModel, x: ArrayLike, runner: Runner) -> Subject:
    if isinstance(net, TorchModel):
        return ModuleSubject(*net._on(x), runner)
    return network_subject(net, x, runner)
