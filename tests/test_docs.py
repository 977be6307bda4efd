"""Runs the examples in the README and the manual, each page in a folder of its own.

A block's title says what happens to it. Without one it is run. With a file's name it is saved, and
with "Output" it is compared with what the block before it printed. Any other, such as "not run",
is passed over.
"""

import re
import shlex
import subprocess
from pathlib import Path

import matplotlib
import pytest

from widelimit._cli import main

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r'^```(\w+)(?: title="([^"\n]*)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
NUMBER = r"(\d+(?:\.\d+)?)"
SLOW = (ROOT / "README.md", ROOT / "docs/tutorial.md")  # They sample thousands of modules.
PAGES = [
    pytest.param(page, marks=[pytest.mark.slow] if page in SLOW else [])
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


def is_printed(quoted, printed):
    """Whether a line occurs in the output, whatever the spaces and the line breaks.

    Another processor can round differently, so a number may be off by 1%, or a decimal by one in
    its last digit.
    """
    parts = re.split(NUMBER, " ".join(quoted.split()))
    pattern = NUMBER.join(map(re.escape, parts[::2]))
    expected = [
        pytest.approx(float(number), rel=0.01, abs=1.01 * 0.1 ** len(decimals) if decimals else 0)
        for number in parts[1::2]
        for decimals in [number.partition(".")[2]]
    ]
    return any(
        [float(number) for number in match.groups()] == expected
        for match in re.finditer(pattern, " ".join(printed.split()))
    )


def test_a_quoted_line_must_have_the_printed_words_and_numbers():
    printed = "Two rows\n  One output   4.32% (exact)\n 146\n"
    assert is_printed("One output 4.33% (exact) 146", printed)
    assert not is_printed("One output 4.52% (exact) 146", printed)
    assert not is_printed("One output 4.32% (exact) 14", printed)
    assert not is_printed("One output 4.32% (sampled) 146", printed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    text = page.read_text(encoding="utf-8")
    if "import torch" in text:
        pytest.importorskip("torch")
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    names, printed = {}, ""
    for language, title, code in BLOCK.findall(text):
        if title == "Output":
            for line in code.splitlines():
                assert is_printed(line, printed), f"{line!r} is not in:\n{printed}"
        elif title.endswith(".py"):
            Path(title).write_text(code, encoding="utf-8")
            monkeypatch.syspath_prepend(tmp_path)
        elif not title:
            if language == "python":
                exec(compile(code, str(page), "exec"), names)
            elif language == "sh":
                for line in code.splitlines():
                    run_line(line)
            printed = capsys.readouterr().out
