"""Runs the examples in the README and the manual, each page in a folder of its own."""

import re
import shlex
import subprocess
from pathlib import Path

import matplotlib
import pytest

from widelimit._cli import main

ROOT = Path(__file__).parent.parent
# A block with a title, such as "not run", does not match.
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))
    if re.search(r"^(```python$|widelimit )", page.read_text(encoding="utf-8"), re.MULTILINE)
]


def run_line(line):
    """Installation commands are left to CI."""
    if line.startswith("widelimit "):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(shlex.split(line, comments=True)[1:])
    elif line.startswith("printf "):
        subprocess.run(line, shell=True, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    if "import torch" in text:
        pytest.importorskip("torch")
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in BLOCK.findall(text):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        else:
            for line in code.splitlines():
                run_line(line)
