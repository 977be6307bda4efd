import html.parser
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

FILE, COLUMN = "<img src=x onerror=alert(1)> $(ls).csv", "<script>document.title='run'</script>"


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


@pytest.fixture
def page(run):
    Path(FILE).write_text(f"{COLUMN},b\n1,2\n-1,0.5\n3,1\n")
    run("report", FILE, "--hidden", "16,16", "--effort", "0.02", "--output", "report.html")
    return Path("report.html").resolve()


def assert_sound(source):
    page = Page(source)
    links = [
        value for _, found in page.tags for name, value in found.items() if name in ("src", "href")
    ]
    assert len(links) == 8
    assert all(link.startswith("data:image/png;base64,") for link in links)
    assert "script" not in dict(page.tags)
    text = "".join(page.text)
    parts = (
        FILE,
        "Wide enough for what?",
        "from its Gaussian limit",
        "Pictures",
        "to repeat",
        shlex.quote(FILE),
        COLUMN,
    )
    assert sorted(parts, key=text.index) == list(parts)


def test_the_page_is_self_contained_and_names_stay_text(page):
    assert_sound(page.read_text())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(page, tmp_path):
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium will not start as root without it.
    command = ["chromium", *flags, "--dump-dom", page.as_uri()]
    assert_sound(subprocess.run(command, capture_output=True, text=True, timeout=120).stdout)
