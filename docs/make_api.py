"""Write api.md from the docstrings: `python docs/make_api.py`."""

import inspect
from pathlib import Path

import optgrad as og

PAGE = Path(__file__).with_name("api.md")
SECTIONS = {
    "optimizers": "Optimizers",
    "schedules": "Schedules",
    "transforms": "Stages",
    "second_order": "Second order",
    "minimization": "Second order",
    "gradient_check": "Second order",
    "sweeps": "Sweeps",
    "tasks": "Tasks",
    "testing": "Testing",
}


def signature(function):
    def show(parameter):
        text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        if parameter.default is parameter.empty:
            return text
        return f"{text}={'…' if callable(parameter.default) else repr(parameter.default)}"

    parameters = inspect.signature(function).parameters.values()
    return f"({', '.join(show(p) for p in parameters if p.name not in ('self', 'cls'))})"


def entry(name, thing):
    is_called = (callable(thing) and not inspect.isclass(thing)) or thing is og.Task
    summary, _, details = inspect.getdoc(thing).partition("\n\n")
    parts = [f"### `{name}{signature(thing) if is_called else ''}`", summary]
    parts += [f"```text\n{details}\n```"] if details else []
    for key, member in vars(thing).items() if thing in (og.Result, og.Stage) else ():
        if not key.startswith("_") and "__" not in key and hasattr(member, "__get__"):
            parts.append(entry(f"{name}.{key}", getattr(thing, key)))
    return "\n\n".join(parts)


def render():
    sections = {title: [] for title in SECTIONS.values()}
    for prefix, module in {"": og, "tasks.": og.tasks, "testing.": og.testing}.items():
        for name in module.__all__:
            if callable(thing := getattr(module, name)):
                sections[SECTIONS[thing.__module__.split(".")[1]]].append(
                    entry(prefix + name, thing)
                )
    head = "# API reference\n\nMade from the docstrings by `python docs/make_api.py`."
    return (
        "\n\n".join([head, *(f"## {k}\n\n" + "\n\n".join(v) for k, v in sections.items())]) + "\n"
    )


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
