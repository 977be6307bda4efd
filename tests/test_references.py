"""Every citation in the source and the manual is in the one bibliography."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BIBLIOGRAPHY = ROOT / "docs" / "methods" / "references.md"
NAME = r"[A-Z][a-zà-ÿ]+(?:-?[A-Z][a-zà-ÿ]+)*"
AUTHORS = rf"{NAME}(?: et al\.| and {NAME})?"
CITATION = re.compile(rf"\b({AUTHORS})(?:, | \(|(?<=al\.) )((?:19|20)\d\d[a-z]?)(?=[),;])")


def citations(text):
    unwrapped = re.sub(r"\s*\n\s*(?:# )?", " ", text)
    return {f"{authors}, {year}" for authors, year in CITATION.findall(unwrapped)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("as in Lee et al. (2018).", {"Lee et al., 2018"}),
        ("# ReLU (Cho and\n    # Saul, 2009, Section 2)", {"Cho and Saul, 2009"}),
        (
            "(Björck, 1967; Sohl-Dickstein et al. 2020)",
            {"Björck, 1967", "Sohl-Dickstein et al., 2020"},
        ),
        ("Of more than 2000 inputs it takes a random 2000, and says so.", set()),
    ],
)
def test_citations_are_recognised(text, expected):
    assert citations(text) == expected


def test_every_citation_is_in_the_bibliography():
    listed = set(re.findall(r"^\| (.+?, \d{4}[a-z]?) \|", BIBLIOGRAPHY.read_text("utf-8"), re.M))
    files = {ROOT / "README.md", *(ROOT / "src").rglob("*.py"), *(ROOT / "docs").rglob("*.md")}
    missing = {
        f"{citation} in {path.relative_to(ROOT)}"
        for path in files - {BIBLIOGRAPHY}
        for citation in citations(path.read_text("utf-8")) - listed
    }
    assert not missing, "Add these to docs/methods/references.md."
