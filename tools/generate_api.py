"""Writes docs/api.md and src/askvit/__init__.pyi from the docstrings and the option dataclasses.

python tools/generate_api.py
"""

import ast
import inspect
import re
import textwrap
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path

import askvit
from askvit.evaluation.audit.audit import Audit
from askvit.evaluation.certify_result import Certification
from askvit.evaluation.result import AttackResult, Result
from askvit.options import RECIPE_DEFAULTS, CallOptions, TrainOptions
from askvit.runtime.signatures import get_attribute_docs

ROOT = Path(__file__).parent.parent
REFERENCE_PATH = ROOT / "docs/api.md"
STUB_PATH = ROOT / "src/askvit/__init__.pyi"
NOTICE = "Generated from the docstrings by `python tools/generate_api.py`."
# The command line passes these options as text, and Python callers may pass more.
PYTHON_ANNOTATIONS = {
    "eps": "str | float | Sequence[str | float] | None",
    "threat": "str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None",
    "loss": "str | Callable[..., Any] | None",
    "transform": "str | Callable[..., Any] | None",
    "mean": "str | float | Sequence[float] | None",
    "std": "str | float | Sequence[float] | None",
    "classes": "StrPath | Sequence[str] | None",
    "weights": "StrPath | None",
    "examples": "StrPath | None",
    "table": "StrPath | None",
}
STUB_IMPORTS = [
    "from askvit import attacks as attacks",
    "from askvit import models as models",
    "from askvit.errors import InputError as InputError",
    "from askvit.storage.serialization import StrPath",
    "from collections.abc import Callable",
    "from collections.abc import Sequence",
    "from typing import Any",
]


def parse_definition(module_name, name):
    """Return the syntax trees of the module and of its function or class `name`."""
    module_tree = ast.parse(inspect.getsource(import_module(f"askvit.{module_name}")))
    definition = next(node for node in module_tree.body if getattr(node, "name", None) == name)
    return module_tree, definition


def list_imports(module_name, module_tree, definition):
    """Return the import statements that the annotations of `definition` need."""
    origins = {
        alias.name: node.module for node in module_tree.body if isinstance(node, ast.ImportFrom) for alias in node.names
    }
    module_names = vars(import_module(f"askvit.{module_name}"))
    arguments = (
        node for node in ast.walk(definition.args) if isinstance(node, ast.arg) and node is not definition.args.kwarg
    )
    annotations = [*(argument.annotation for argument in arguments), definition.returns]
    names = {node.id for annotation in annotations for node in ast.walk(annotation) if isinstance(node, ast.Name)}
    return [
        f"from {origins.get(name, f'askvit.{module_name}')} import {name}" for name in names if name in module_names
    ]


def get_option_docs(options_class):
    """Return the docstring of each option, with the default recipe's value where it sets one."""
    docs = get_attribute_docs(options_class)
    if options_class is TrainOptions:
        for name, value in RECIPE_DEFAULTS.items():
            docs = docs | {name: f"{docs[name]} The default recipe has {value!r}."}
    return docs


def format_parameter(argument, default):
    if default is None:
        return ast.unparse(argument)
    value = ast.unparse(default) if isinstance(default, ast.Constant) else "..."
    return f"{ast.unparse(argument)} = {value}"


def format_stub_function(definition, options_class):
    arguments = definition.args
    positional_defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    parameters = [*map(format_parameter, arguments.args, positional_defaults, strict=True), "*"]
    parameters += map(format_parameter, arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    for field in fields(options_class):
        annotation = PYTHON_ANNOTATIONS.get(field.name, inspect.formatannotation(field.type))
        parameters.append(f"{field.name}: {annotation} = {field.default!r}")

    option_entries = [
        textwrap.fill(f"{name}: {text}", 112, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name, text in get_option_docs(options_class).items()
    ]
    options_entry = re.compile(r"^    \*\*options:.*(\n {8}.*)*", re.MULTILINE)
    docstring = options_entry.sub(lambda match: "\n".join(option_entries), ast.get_docstring(definition))
    header = "".join(f"    {parameter},\n" for parameter in parameters)
    body = textwrap.indent(f'"""{docstring}\n"""', " " * 4)
    return f"def {definition.name}(\n{header}) -> {ast.unparse(definition.returns)}:\n{body}\n"


def generate_stub():
    imports = set(STUB_IMPORTS)
    functions = []
    for name, (module_name, options_class) in askvit._ENTRY_POINTS.items():
        if options_class is None:
            imports.add(f"from askvit.{module_name} import {name} as {name}")
            continue
        module_tree, definition = parse_definition(module_name, name)
        imports.update(list_imports(module_name, module_tree, definition))
        functions.append(format_stub_function(definition, options_class))
    return "\n".join([f"# {NOTICE}\n", *sorted(imports), "\n__version__: str\n", *functions])


def format_docstring(docstring):
    """Return a Google-style docstring as Markdown: each entry of a section becomes a list item."""
    text = re.sub(r"\n {8,}", " ", docstring or "")
    text = re.sub(r"^(Args|Attributes|Returns|Raises):$", r"**\1**\n", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}(\*{0,2}\w+):", r"- `\1`:", text, flags=re.MULTILINE)
    return re.sub(r"^ {4}", "", text, flags=re.MULTILINE)


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |" for cells in lines)


def format_entry_point(name, module_name, options_class):
    _, definition = parse_definition(module_name, name)
    paragraphs = [f"## askvit.{name}"]
    if isinstance(definition, ast.FunctionDef):
        for argument in ast.walk(definition.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        paragraphs.append(f"`askvit.{name}({ast.unparse(definition.args)})`")
    paragraphs.append(format_docstring(ast.get_docstring(definition)))
    if options_class:
        paragraphs.append(f"Options: [{options_class.__name__}](#{options_class.__name__.lower()}).")
    return paragraphs


def format_options(options_class):
    """Return a table of the options that `options_class` adds to its base, or redefines."""
    paragraphs = [f"## {options_class.__name__}"]
    base_name = options_class.__base__.__name__
    if base_name.endswith("Options"):
        paragraphs.append(f"All of [{base_name}](#{base_name.lower()}), and:")
    docs = get_option_docs(options_class)
    rows = [
        [f"`{field.name}`", f"`{field.default!r}`", docs[field.name]]
        for field in fields(options_class)
        if field.name in inspect.get_annotations(options_class)
    ]
    return [*paragraphs, format_table(["Keyword", "Default", "Meaning"], rows)]


def format_result_class(result_class):
    """Return the docstring of `result_class`, and a table of its documented attributes, properties and methods."""
    docs = get_attribute_docs(result_class)
    for name, member in vars(result_class).items():
        if not name.startswith("_") and (isinstance(member, property) or inspect.isfunction(member)) and member.__doc__:
            suffix = "()" if inspect.isfunction(member) else ""
            docs[name + suffix] = " ".join(inspect.getdoc(member).split("\n\n")[0].split())
    table = format_table(["Member", "Meaning"], [[f"`{name}`", text] for name, text in docs.items()])
    return [f"## {result_class.__name__}", format_docstring(inspect.getdoc(result_class)), table]


def generate_reference():
    paragraphs = ["# API reference", f"{NOTICE} An option's flag is its keyword with hyphens."]
    options_classes = {CallOptions.__name__: CallOptions}
    for name, (module_name, options_class) in askvit._ENTRY_POINTS.items():
        paragraphs += format_entry_point(name, module_name, options_class)
        if options_class:
            options_classes |= {base.__name__: base for base in options_class.__mro__ if is_dataclass(base)}
    for options_class in sorted(options_classes.values(), key=lambda candidate: len(candidate.__mro__)):
        paragraphs += format_options(options_class)
    for result_class in (Result, AttackResult, Audit, Certification):
        paragraphs += format_result_class(result_class)
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(generate_reference(), encoding="utf-8")
    STUB_PATH.write_text(generate_stub(), encoding="utf-8")
