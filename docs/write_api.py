"""Writes api.md from the docstrings, so that the reference can be read in a clone."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

import optax_ema as oe

PAGE = Path(__file__).with_name("api.md")
MODULES = [oe, oe.presets, oe.nnx, oe.linen, oe.posthoc, oe.pytorch]
INTRODUCTION = """# API reference

`make docs` writes this page from the docstrings.

Every transformation is an `optax.GradientTransformationExtraArgs`. Its state is a `NamedTuple` of
arrays that shares no memory with the parameters, and whose types do not change from step to step.
It works eagerly and under `jit`, `scan`, `cond`, `vmap`, `grad` and `shard_map`. Leaves may be
`None`, empty, complex, integer or bool. A bad argument raises a `ValueError` or a `TypeError` that
names it, but traced values are not checked for their range."""


def signature(name: str, function: Callable[..., object]) -> str:
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    arguments = definition.args
    arguments.args = [argument for argument in arguments.args if argument.arg != "self"]
    for argument in (*arguments.args, *arguments.kwonlyargs):
        argument.annotation = None
    return code(
        "py", textwrap.fill(f"{name}({ast.unparse(arguments)})", 96, subsequent_indent="    ")
    )


def code(language: str, text: str) -> str:
    return f"```{language}\n{text}\n```"


def prose(thing: object) -> Iterator[str]:
    summary, *sections = re.split(
        r"^(Args|Attributes|Returns|Examples):\n", inspect.getdoc(thing), flags=re.M
    )
    yield summary.strip()
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        text = textwrap.dedent(body).strip()
        if title == "Examples":
            yield code("pycon", text)
        elif title == "Returns":
            yield f"Returns: {text}"
        else:
            yield re.sub(r"^(\w+):", r"- `\1`:", text, flags=re.M).replace("\n    ", "\n  ")


def entry(name: str, thing: object, level: int = 3) -> Iterator[str]:
    yield f"{'#' * level} {name}"
    is_class = inspect.isclass(thing) and not issubclass(thing, tuple)
    if is_class or inspect.isfunction(thing):
        yield signature(name, thing.__init__ if is_class else thing)
    yield from prose(thing)
    for member, value in vars(thing).items() if is_class else ():
        if not member.startswith("_"):
            yield from entry(f"{name}.{member}", value, level + 1)


def render() -> str:
    blocks = [INTRODUCTION]
    for module in MODULES:
        description = inspect.getdoc(module)
        if hasattr(module, "__path__"):  # The rest of a package's docstring is a map of its source.
            description = description.split("\n\n")[0]
        blocks += [f"## {module.__name__}", description]
        for name in module.__all__:
            if not inspect.ismodule(thing := getattr(module, name)):
                blocks += entry(name, thing)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
