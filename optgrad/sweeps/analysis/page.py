"""One HTML file that stands alone. Every text in it is escaped."""

import base64
import functools
import html
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from optgrad.sweeps.records.files import replacing

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 90em; margin: 2em auto; padding: 0 1em }
.verdict { font-size: 1.1em; background: #eef3fa; border-left: 4px solid #27b; padding: .6em 1em }
.table { overflow-x: auto }
table { border-collapse: collapse; font-size: .9em; font-variant-numeric: tabular-nums }
th, td { border-bottom: 1px solid #ddd; padding: .3em .7em; text-align: left }
img { max-width: 100%; vertical-align: top }
"""
# A large number up to this is written out.
_LARGEST_COUNT = 1e12
# An interval stays on one line.
_UNBROKEN = "\N{NO-BREAK SPACE}"
_DPI = 144
_CSS_PIXELS_PER_INCH = 84


class Section(NamedTuple):
    """A heading, a paragraph, and then tables and named figures."""

    heading: str
    text: str
    tables: Iterable[pd.DataFrame] = ()
    figures: Mapping[str, Figure] = {}
    digits: int = 4


def _cell(digits: int, value: Any) -> str:
    if isinstance(value, float):
        is_count = 10**digits <= abs(value) < _LARGEST_COUNT
        return "" if np.isnan(value) else f"{value:,.0f}" if is_count else f"{value:.{digits}g}"
    return str(value)


def readable(table: pd.DataFrame, digits: int, space: str = " ") -> pd.DataFrame:
    """The table as text, with each interval in its figure's cell, and without empty columns."""
    text = table.astype(object).map(functools.partial(_cell, digits))
    for name in (x for x in table if {f"{x}_low", f"{x}_high"} <= set(table)):
        low, high = text.pop(f"{name}_low"), text.pop(f"{name}_high")
        text[name] += (" (" + low + f"{space}to{space}" + high + ")").where(low != high, "")
    return text.loc[:, (text != "").any()]


def _image(name: str, figure: Figure) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=_DPI)
    source, width = (
        base64.b64encode(picture.getvalue()).decode(),
        figure.get_figwidth() * _CSS_PIXELS_PER_INCH,
    )
    return (
        f'<img alt="{html.escape(name)}" width="{width:.0f}" src="data:image/png;base64,{source}">'
    )


def _section(section: Section) -> list[str]:
    with pd.option_context("display.max_colwidth", None):
        tables = [
            readable(each, section.digits, _UNBROKEN).to_html(index=False, border=0)
            for each in section.tables
        ]
    return [
        f"<h2>{html.escape(section.heading)}</h2>",
        f"<p>{html.escape(section.text)}</p>",
        *(f'<div class="table">{table}</div>' for table in tables),
        *(_image(name, figure) for name, figure in section.figures.items()),
    ]


def write_page(
    path: str | os.PathLike[str],
    title: str,
    verdicts: Iterable[str],
    sections: Iterable[Section],
    environment: Mapping[str, str],
) -> None:
    closing = Section("Environment", "", [pd.DataFrame([environment])])
    lines = [
        '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{html.escape(title)}</title>\n<style>{_STYLE}</style>",
        f"<h1>{html.escape(title)}</h1>",
        *(f'<p class="verdict">{html.escape(verdict)}</p>' for verdict in verdicts),
        *(line for section in (*sections, closing) for line in _section(section)),
        "</html>\n",
    ]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with replacing(Path(path)) as file:
        file.write("\n".join(lines).encode())
