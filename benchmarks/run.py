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
    parser.add_argument("--only", choices=["speed", "resources"], help="print one table")
    arguments = parser.parse_args()
    if arguments.only != "resources":
        show(speed.HEADINGS, speed.rows(arguments.peer))
    if arguments.only != "speed":
        show(resources.HEADINGS, resources.rows())
