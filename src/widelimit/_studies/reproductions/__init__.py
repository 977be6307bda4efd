"""The figures of `widelimit reproduce`. Each function returns one figure, and its numbers."""

from widelimit._studies.reproductions import lecture, open_questions, paper
from widelimit._studies.reproductions.paper import Experiment

FIGURES = {
    "figure2": paper.figure2,
    "figure3": paper.figure3,
    "figure4": paper.figure4,
    "depth": paper.depth,
    "transport": open_questions.transport,
    "stable": open_questions.stable,
    "pairs": lecture.pairs,
    "linear-neuron": lecture.linear_neuron,
    "arccosine": lecture.arccosine,
    "functions": lecture.functions,
}
