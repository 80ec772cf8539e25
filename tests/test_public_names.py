"""Every public name, argument and flag is a promise, so none comes or goes by accident.

`python -m tests.test_public_names` rewrites the list. A change may add to a line of it, or add
lines, but a release never takes anything away.
"""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pydantic
import typer

import hookline as hl
from hookline import compat, errors
from hookline.cli import app
from hookline.coders import ForwardPassResult
from hookline.compat.tdhook import HookedModuleRun, HookFactory
from hookline.kernels import Code
from hookline.models import LoadedModel
from hookline.pages.report import Report
from hookline.pipeline import RunResult
from hookline.store import Column, Rows

LIST = Path(__file__).with_name("public_names.txt")
ONLY_RETURNED = [
    Code,
    Column,
    ForwardPassResult,
    HookedModuleRun,
    LoadedModel,
    Report,
    Rows,
    RunResult,
]
MADE_BY_CALLS = [
    *ONLY_RETURNED,
    hl.Communicator,
    hl.Evaluation,
    hl.Probe,
    hl.Store,
    hl.WholeMemoryTensor,
]


def arguments(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def members(cls):
    """What Hookline's own classes define or assign, without what PyTorch's bring."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("hookline"):
            source = inspect.getsource(base)
            assigned = " ".join(re.findall(r"^ +(self\.[^=(\n]*) = ", source, re.MULTILINE))
            names |= {*re.findall(r"self\.(\w+)", assigned), *vars(base)}
            names |= set(inspect.get_annotations(base))
    return sorted(name for name in names - set(dir(pydantic.BaseModel)) if name[0] != "_")


def lines_of(name, value):
    if not inspect.isclass(value):
        yield name + arguments(value)
        return
    ours = getattr(value.__init__, "__module__", "").startswith("hookline")
    yield name + (arguments(value.__init__) if ours and value not in MADE_BY_CALLS else "")
    for member in members(value):
        found = inspect.getattr_static(value, member, None)
        is_method = inspect.isfunction(found) or isinstance(found, classmethod | staticmethod)
        yield f"{name}.{member}{arguments(getattr(value, member)) if is_method else ''}"


def surface():
    for name in hl.__all__:
        yield from lines_of(name, getattr(hl, name))
    yield from lines_of("compat.tdhook.HookFactory", HookFactory)
    for cls in ONLY_RETURNED:
        yield from lines_of(f"<{cls.__name__}>", cls)
    yield from (f"errors.{name}" for name in vars(errors) if name[0] != "_")
    for module in pkgutil.iter_modules(compat.__path__):
        names = importlib.import_module(f"hookline.compat.{module.name}").__all__
        yield from (f"compat.{module.name}.{name}" for name in sorted(names))
    for name, command in typer.main.get_command(app).commands.items():
        flags = [flag for option in command.params for flag in option.opts + option.secondary_opts]
        yield " ".join(["hookline", name, *flags])


def test_the_public_names_are_the_listed_ones():
    assert list(surface()) == LIST.read_text().splitlines()


def test_the_manual_has_every_exported_name():
    page = (LIST.parent.parent / "docs/reference.md").read_text()
    names = [*hl.__all__, *(name for name in vars(errors) if name[0] != "_")]
    assert [name for name in names if f"`{name}`" not in page] == []


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in surface()))
