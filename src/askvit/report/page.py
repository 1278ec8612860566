"""Renders HTML reports: single files that need no network and run no script. This module imports no torch."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from askvit.report import findings, records
from askvit.report.summary import format_interval
from askvit.storage.serialization import write_atomically

TEMPLATE_FUNCTIONS = (
    findings.get_threat_title,
    findings.get_trust_label,
    records.get_accuracy,
    records.get_accuracy_interval,
    records.get_class_name,
)


def write_page(path: Path, template_name: str, **values: Any) -> None:
    html = render_page(template_name, **values)
    write_atomically(path, html.encode(errors="replace"))


def render_page(template_name: str, **values: Any) -> str:
    return _get_environment().get_template(template_name).render(values)


@cache
def _get_environment() -> Environment:
    """Return the shared environment. It caches compiled templates, which take about 0.2 s to compile."""
    environment = Environment(loader=PackageLoader("askvit.report", "."), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"percent": "{:.1%}".format, "integer": "{:,.0f}".format, "interval": format_interval}
    environment.globals |= {function.__name__: function for function in TEMPLATE_FUNCTIONS}
    return environment
