"""Prints the benchmark tables. `make benchmark` sets up the peer and calls this."""

import argparse

import resources
import speed


def show(headings, rows):
    print(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="a Python that has peer-requirements.txt installed")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=["speed", "families", "resources", *speed.ROWS, *speed.FAMILY_ROWS],
        default=["speed", "families", "resources"],
        metavar="NAME",
        help="the tables, or the rows of the first two, to print: %(choices)s",
    )
    arguments = parser.parse_args()
    for table, headings, rows in (
        ("speed", speed.HEADINGS, speed.ROWS),
        ("families", speed.FAMILY_HEADINGS, speed.FAMILY_ROWS),
    ):
        if chosen := [row for name, row in rows.items() if {name, table} & {*arguments.only}]:
            show(headings, (row(arguments.peer) for row in chosen))
    if "resources" in arguments.only:
        show(resources.HEADINGS, resources.rows())
