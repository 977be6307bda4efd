"""What --help shows beyond the commands' own signatures."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

PAPER = (
    "The paper is Basteri and Trevisan (2022), Quantitative Gaussian Approximation of Randomly "
    "Initialized Deep Neural Networks, arXiv:2203.07379."
)
EXAMPLES = {
    "report": "--hidden 64,64 --activation tanh --output report.html",
    "kernel": "x.csv --kind ntk --output kernel.npy",
    "sample": "x.csv --draws 1000 --hidden 64,64 --output draws.npy",
    "sweep": "--widths 16,64,256 --depths 1,2 --plot sweep.png",
    "reproduce": "transport functions --output figures",
    "predict": "train.csv test.csv --target price --output predictions.csv",
}

# Shared options that mean less to one command. None hides one that has no effect there. It is still
# accepted, so that one set of network options can be given to every command.
_LIMIT_ONLY = {
    "hidden": "Hidden widths, of which the limit uses only the count; '' for none.",
    "outputs": None,
    "seed": "With --model, the seed under which a PyTorch module is built.",
}
_REWORDED: dict[str | None, dict[str, str | None]] = {
    "kernel": _LIMIT_ONLY,
    "predict": _LIMIT_ONLY
    | {"standardize": "With --no-auto, give each column mean 0 and variance 1."},
    "sweep": {"hidden": "Its count is the default depth. --widths gives the widths."},
}


def _tidy(command: Any, context: Any) -> None:
    reworded = _REWORDED.get(command.name, {})
    for option in command.get_params(context):
        if getattr(option, "is_flag", False):
            option.metavar = ""  # Typer would print <bool>, though a flag takes no value.
        if option.name in reworded:
            option.help, option.hidden = reworded[option.name], not reworded[option.name]


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _tidy(self, ctx)
        super().format_help(ctx, formatter)


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _tidy(self, ctx)
        super().format_help(ctx, formatter)
