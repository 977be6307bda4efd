"""Imports what --model names, keeps it apart from the command, and reports its errors."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from widelimit._cli import outputs, terminal
from widelimit._support.errors import InputError, WidelimitError

_files: set[str] = set()  # Those that --model has imported.


def shielded(command: Callable[..., None]) -> Callable[..., None]:
    """With --model, that code may print and change directory at any time, from any thread.

    So before it is imported, the command's paths become absolute, and its results get a stream of
    their own.
    """

    @functools.wraps(command)
    def run(**values: Any) -> None:
        if values.get("model") is None:
            return command(**values)
        context = values["context"]
        files = {each.name for each in context.command.params if each.param_type_name == "argument"}
        is_whole_process = context.obj == sys.argv[1:]
        with contextlib.chdir(Path.cwd()), terminal.reserved_stdout(for_good=is_whole_process):
            for name, value in values.items():
                if isinstance(value, Path):
                    values[name] = value.absolute()
                elif name in files and value not in (None, "-"):
                    values[name] = str(Path(os.path.expanduser(value)).absolute())  # noqa: PTH111
            return command(**values)

    return run


def find(reference: str) -> Any:
    """The object that "package.module:name" or "model.py:name" stands for."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise InputError(f"--model takes package.module:name or file.py:name; got {reference!r}.")
    with running(f"Importing {source}"):
        module = _from_file(Path(source)) if source.endswith(".py") else _by_name(source)
    if file := getattr(module, "__file__", None):
        _files.add(file)
        outputs.claim_input(file)
    with running(f"Looking up {name} in {source}"):
        return functools.reduce(getattr, name.split("."), module)


@contextlib.contextmanager
def running(what: str) -> Iterator[None]:
    """What users' code raises becomes a message."""
    try:
        yield
    except SystemExit:
        raise InputError(
            f'{what} tried to end the program. Put its work under if __name__ == "__main__".'
        ) from None
    except (WidelimitError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{what} failed with {_described(error)}.") from error


def blame(error: Exception) -> str | None:
    """A message, if `error` passed through the imported code, as from a custom activation."""
    if not any(each.filename in _files for each in traceback.extract_tb(error.__traceback__)):
        return None
    return f"The code of --model failed with {_described(error)}."


def _described(error: Exception) -> str:
    """With the innermost line of the imported code, or of a module that was being imported."""
    from widelimit._torch.running.calls import summary

    frames = traceback.extract_tb(error.__traceback__)
    frames[:] = [each for each in frames if each.filename in _files or each.name == "<module>"]
    place = f", at line {frames[-1].lineno} of {Path(frames[-1].filename).name}" if frames else ""
    return summary(error) + place


def _by_name(name: str) -> ModuleType:
    with _searching(Path.cwd()):
        return importlib.import_module(name)


def _from_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    if not path.is_file():
        raise InputError(f"--model names the file {path}, which does not exist.")
    with _searching(path.parent):
        # Under its own name it can be pickled, and its neighbours can import it.
        found = path.stem.isidentifier() and importlib.util.find_spec(path.stem)
        if found and found.origin == str(path):
            return importlib.import_module(path.stem)
        spec: Any = importlib.util.spec_from_file_location("_widelimit_model", path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


@contextlib.contextmanager
def _searching(folder: Path) -> Iterator[None]:
    """`folder` comes first during the import. Later it comes last, so that it hides no library."""
    sys.path.insert(0, entry := str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        if entry in sys.path:
            sys.path.remove(entry)
        if entry not in sys.path:
            sys.path.append(entry)
