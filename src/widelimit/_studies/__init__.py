"""Reports, sweeps and reproductions. They compute and return data; others draw and print it."""

from widelimit._studies.reports import Report, report
from widelimit._studies.sweeps import Sweep, sweep
