"""The command. It parses, calls the library, and prints.

Heavy imports happen inside the commands, so that ``--help`` is quick.
"""

from widelimit._cli.app import main
