"""Write reference.md from the docstrings: ./run python docs/reference.py"""

import dataclasses
import inspect
import re
import typing
from functools import cached_property
from pathlib import Path

import fem_inverse as fi

PAGE = Path(__file__).with_name("reference.md")
HEAD = """# API reference

Made from the docstrings by `docs/reference.py`. Everything is `fem_inverse.NAME`, apart from the
results, which methods return. "Collective" means that all ranks must make the call together.
"""


class Default:
    """Prints a default value without its address."""

    def __init__(self, value):
        plain = isinstance(value, str | int | float | tuple | None)
        self.text = repr(value) if plain else "..."

    def __repr__(self):
        return self.text


def signature(function):
    parameters = [
        p.replace(
            annotation=p.empty, default=p.default if p.default is p.empty else Default(p.default)
        )
        for p in inspect.signature(function).parameters.values()
        if p.name != "self" and not p.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def markdown(thing):
    """A Google-style docstring, with its sections as lists."""
    text = inspect.getdoc(thing) or ""

    def section(match):
        entries = re.sub(r"(?m)^    (\S[^:\n]*?): ", r"- `\1`: ", match[2])
        return f"{match[1]}:\n\n" + re.sub(r"(?m)^ {4,}", "  ", entries)

    return re.sub(r"(?m)^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)", section, text)


def members(kind):
    for name, member in inspect.getmembers_static(kind):
        lazy = isinstance(member, property | cached_property)
        own = str(getattr(member, "__module__", "")).startswith("fem_inverse")
        if not name.startswith("_") and (lazy or own) and member.__doc__:
            call = "" if lazy else signature(getattr(kind, name))
            yield f"**`.{name}{call}`**: {markdown(member)}"


def entry(name, thing, call=True):
    errors = inspect.isclass(thing) and issubclass(thing, BaseException)
    usage = f"`{name}{signature(thing)}`" if call and not errors else ""
    parts = [f"### {name}", usage, markdown(thing)]
    return [part for part in (*parts, *(members(thing) if inspect.isclass(thing) else ())) if part]


def exported(module, prefix=""):
    """A module's public names, with those of the modules among them."""
    own = [n for n, t in vars(module).items() if getattr(t, "__module__", "") == module.__name__]
    for name in getattr(module, "__all__", [name for name in own if not name.startswith("_")]):
        thing = getattr(module, name)
        yield from (
            exported(thing, f"{prefix}{name}.")
            if inspect.ismodule(thing)
            else [(prefix + name, thing)]
        )


def page():
    everything = dict(exported(fi))
    models = {name: thing for name, thing in everything.items() if name.startswith("models.")}
    public = {name: thing for name, thing in everything.items() if name not in models}
    returned = [getattr(thing, "__annotations__", {}).get("return") for thing in public.values()]
    kinds = [kind for hint in returned for kind in (hint, *typing.get_args(hint))]
    results = {k.__name__: k for k in (*kinds, *public.values()) if dataclasses.is_dataclass(k)}
    results = {name: kind for name, kind in results.items() if kind in kinds}
    groups = {
        "Classes": {n: t for n, t in public.items() if inspect.isclass(t) and n not in results},
        "Functions": {n: t for n, t in public.items() if not inspect.isclass(t)},
        "Ready-made models": models,
        "Results": results,
    }
    parts = [HEAD.strip()]
    for title, things in groups.items():
        parts.append(f"## {title}")
        for name in sorted(things, key=str.lower):
            parts += entry(name, things[name], call=title != "Results")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
