"""Formats a table as Markdown, CSV or LaTeX, escaping user-supplied text in each."""

import csv
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from io import StringIO
from textwrap import wrap

from askvit.storage.serialization import StrPath, make_directory, write_atomically

SIGNIFICANCE_MARK = "\N{DAGGER}"
WARNING_MARK = "(!)"
NOT_RUN = "not run"
LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after the \\ that ends a row, "[" and "*" would be parsed as its options
    "*": "{*}",
    "\N{PLUS-MINUS SIGN}": r"$\pm$",
    SIGNIFICANCE_MARK: r"$^\dagger$",
}
# An underscore inside a word is not markup, and neither is an ampersand that starts no entity, as in C&W.
MARKDOWN_MARKUP = re.compile(r"([\\`*\[\]<>|~$]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_]))")
SPREADSHEET_FORMULA_START = re.compile(r"^(?=\s*[=+\-@])")


@dataclass(frozen=True, repr=False)
class Table:
    header: list[str]
    rows: list[list[str]]
    note: str
    setting_columns: tuple[str, ...] = ()  # the columns that often have the same value in every row
    has_suffixes: bool = True  # whether ", " in a column's name starts the suffix by which the table is split
    max_title_width: int | None = None  # in characters; LaTeX breaks a longer column name into lines

    def markdown(self) -> str:
        blocks = []
        for header, *rows in self.split_by_suffix():
            separator = ["---"] * len(header)
            blocks.append("".join(_format_markdown_row(cells) for cells in (header, separator, *rows)))
        return "\n".join([*blocks, f"{_escape_markdown(self.note)}\n"])

    def csv(self) -> str:
        """Return CSV text. A cell that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
        buffer = StringIO()
        writer = csv.writer(buffer, lineterminator="\n")
        for cells in (self.header, *self.rows):
            writer.writerow(SPREADSHEET_FORMULA_START.sub("'", cell) for cell in cells)
        return buffer.getvalue()

    def latex(self) -> str:
        """Return a tabular environment. To fit a page, a setting that all rows share is stated once, below them."""
        shared_settings = self.get_shared_settings()
        subtables = self.split_by_suffix(excluded_columns=shared_settings)
        column_count = max(len(header) for header, *_ in subtables)
        lines = [f"% {_collapse_whitespace(self.note)}", rf"\begin{{tabular}}{{{'l' * column_count}}}"]
        for titles, *rows in subtables:
            header = _format_latex_row(map(self._format_latex_title, titles))
            body = [_format_latex_row(map(_escape_latex, cells)) for cells in rows]
            lines += [r"\hline", header, r"\hline", *body, r"\hline"]
        for name, value in shared_settings.items():
            lines.append(rf"\multicolumn{{{column_count}}}{{l}}{{\footnotesize {name}: {_escape_latex(value)}}} \\")
        return "\n".join([*lines, r"\end{tabular}", ""])

    def write(self, out: StrPath, name: str = "comparison") -> None:
        """Write `name`.md, `name`.csv and `name`.tex to the directory `out`."""
        directory = make_directory(out)
        for suffix, text in (("md", self.markdown()), ("csv", self.csv()), ("tex", self.latex())):
            write_atomically(directory / f"{name}.{suffix}", text.encode(errors="replace"))

    def get_shared_settings(self) -> dict[str, str]:
        shared_settings = {}
        for name in self.setting_columns:
            values = {cells[self.header.index(name)] for cells in self.rows}
            if len(values) == 1:
                shared_settings[name] = values.pop()
        return shared_settings

    def split_by_suffix(self, excluded_columns: Container[str] = ()) -> list[list[list[str]]]:
        """Return one subtable, header first, for each suffix of column names such as "PGD, direct".

        Each repeats the first column, with the suffix as its title.
        """
        indices_by_suffix: dict[str, dict[str, int]] = {}
        for index, name in enumerate(self.header):
            if name in excluded_columns:
                continue
            title, _, suffix = name.partition(", ") if self.has_suffixes else (name, "", "")
            indices = indices_by_suffix.setdefault(suffix, {})
            if suffix and not indices:
                indices[suffix[0].upper() + suffix[1:]] = 0
            indices[title] = index

        subtables = []
        for indices in indices_by_suffix.values():
            rows = [[cells[index] for index in indices.values()] for cells in self.rows]
            subtables.append([list(indices), *rows])
        return subtables

    def _format_latex_title(self, title: str) -> str:
        if self.max_title_width is None or len(title) <= self.max_title_width:
            return _escape_latex(title)
        title_lines = wrap(title, self.max_title_width, break_long_words=False)
        return r"\shortstack[l]{" + r" \\ ".join(map(_escape_latex, title_lines)) + "}"

    __repr__ = markdown


def _format_markdown_row(cells: list[str]) -> str:
    return f"| {' | '.join(map(_escape_markdown, cells))} |\n"


def _format_latex_row(escaped_cells: Iterable[str]) -> str:
    return " & ".join(escaped_cells) + r" \\"


def _escape_markdown(text: str) -> str:
    return MARKDOWN_MARKUP.sub(r"\\\1", _collapse_whitespace(text))


def _escape_latex(text: str) -> str:
    return _collapse_whitespace(text).translate(str.maketrans(LATEX_ESCAPES))


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())
