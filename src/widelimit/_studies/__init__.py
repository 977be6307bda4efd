"""Reports, sweeps and reproductions. They compute and return data; others draw and print it."""

from widelimit._studies.reporting import report
from widelimit._studies.reports import Report
from widelimit._studies.sweeps import Sweep, sweep
