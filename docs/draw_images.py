"""Redraws the pictures in images/. Run it from the project's root."""

import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from matplotlib import pyplot

import widelimit as wl
from widelimit import plots

images = Path("docs/images").resolve()
page = Path("docs/guides/pictures.md").read_text(encoding="utf-8")

with tempfile.TemporaryDirectory() as folder, chdir(folder):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    command = [sys.executable, "-m", "widelimit", "reproduce", "figure4", "pairs", "transport"]
    subprocess.run([*command, "--output", "."], check=True)
    for name in ("figure4.png", "pairs.png", "transport.png", "activations.png", "phases.png"):
        shutil.copy(name, images)

widths = [2**power for power in range(4, 15)]
found = wl.sweep(wl.MLP([1, 1]), [[1, 1, 1]], widths=widths, draws=100_000, rng=0)
figure, ax = pyplot.subplots(figsize=(7, 4.2), layout="constrained")
plots.convergence(found, ax)
figure.savefig(images / "convergence.png", dpi=110)

guide = Path("docs/guides/after-data.md").read_text(encoding="utf-8")
exec(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[0], {})
figure = pyplot.gcf()  # The example's own.
figure.set_size_inches(6, 4)
figure.savefig(images / "finite-posterior.png", dpi=130)

guide = Path("docs/guides/initialization.md").read_text(encoding="utf-8")
with chdir(images):
    exec(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[0], {})
