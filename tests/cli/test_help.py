import re
from pathlib import Path

import pytest
import typer

from widelimit._cli.app import app

COMMANDS = list(typer.main.get_command(app).commands)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_a_flag_shows_no_type(run, command):
    assert "bool" not in run(*command.split(), "--help").out.lower()


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_no_value_shows_its_type_in_python(run, command):
    """Only choices, such as <nngp|ntk>, stand in angle brackets."""
    assert not re.findall(r"<[^|<>\s]+>", run(*command.split(), "--help").out)


@pytest.mark.parametrize("command", ["", "reproduce"])
def test_the_paper_is_named(run, command):
    assert "Basteri and Trevisan (2022)" in run(*command.split(), "--help").out


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_the_example_runs(run, command):
    table = "size,price\n" + "".join(f"{size / 4},{size**2 / 7}\n" for size in range(12))
    for name in ("train.csv", "test.csv"):
        Path(name).write_text(table)
    example = re.search(r"Example: widelimit (.*)", run(command, "--help").out)[1].split()
    assert example[0] == command
    run(*example)
    assert Path(example[-1]).exists()


def test_an_option_without_effect_is_accepted_but_not_offered(run):
    assert run("kernel", "x.csv", "--outputs", 3).out == run("kernel", "x.csv").out
    offering = [each for each in COMMANDS if "--outputs" in run(each, "--help").out]
    assert offering == ["report", "sample", "sweep"]
