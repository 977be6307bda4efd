"""Pictures of results. Each function draws on `ax`, or on a new figure, and returns the axes."""

from widelimit.plots._convergence import convergence, layer_shares
from widelimit.plots._health import initialization
from widelimit.plots._learning import finite_posterior_band, posterior_band, training_curves
from widelimit.plots._outputs import function_draws, kernel_heat_map, output_density, pairs
from widelimit.plots._phases import phase_diagram
from widelimit.plots._scaling import scaling
from widelimit.plots._transfer import learning_rates
from widelimit.plots._transport import transport_map

__all__ = [
    "convergence",
    "finite_posterior_band",
    "function_draws",
    "initialization",
    "kernel_heat_map",
    "layer_shares",
    "learning_rates",
    "output_density",
    "pairs",
    "phase_diagram",
    "posterior_band",
    "scaling",
    "training_curves",
    "transport_map",
]
