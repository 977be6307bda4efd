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


class _Tidied:
    def format_help(self: Any, ctx: Any, formatter: Any) -> None:
        reworded = _REWORDED.get(self.name, {})
        for each in self.get_params(ctx):
            # Typer would print the type in Python, such as <bool> or <list[str]>.
            if each.param_type_name == "argument":
                each.display_type = lambda ctx: ""
            elif each.is_flag:
                each.metavar = ""
            if each.name in reworded:
                each.help, each.hidden = reworded[each.name], not reworded[each.name]
        super().format_help(ctx, formatter)  # type: ignore[misc]


class Command(_Tidied, TyperCommand):
    pass


class Group(_Tidied, TyperGroup):
    pass
