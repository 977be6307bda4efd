"""How far a finite network is from its limit: exactly, within a bracket, or from two samples."""

from widelimit._distance.joint.empirical import EmpiricalDistance, empirical_distance
from widelimit._distance.joint.true_distance import Distance, distance
