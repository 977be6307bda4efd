"""One question over a grid of widths, with a journal that lets it resume."""

from widelimit._distance.sweeps.public import Sweep, sweep
