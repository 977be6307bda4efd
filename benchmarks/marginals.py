"""Accuracy and time of `marginal_distance`. models.py times PyTorch models.

python benchmarks/marginals.py
"""

import json
import time
from pathlib import Path

import widelimit as wl

CASES = Path(__file__).parent.parent / "tests" / "reference" / "marginals.json"


def reference_cases():
    print("| Case | Reference | Error | Standard error | Seconds |\n|---|---|---|---|---|")
    for case in json.loads(CASES.read_text()):
        names = "activation", "weights", "weight_variance", "bias_variance"
        net = wl.MLP(case["hidden_widths"], **{name: case[name] for name in names})
        of = "outputs" if len(case["inputs"]) == 1 else "differences"
        start, truth = time.perf_counter(), case["relative"]
        found = wl.marginal_distance(net, case["inputs"], of=of, rng=0)
        print(
            f"| {case['id']} | {100 * truth:.3g}% | {found.relative / truth - 1:+.2%} "
            f"| {found.standard_error / truth:.2%} | {time.perf_counter() - start:.1f} |"
        )


if __name__ == "__main__":
    reference_cases()
