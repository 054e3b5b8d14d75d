"""The report as HTML and as Markdown. Both templates escape every value, since images and logs wrote some."""

import re
import shlex
from collections import Counter

import jinja2

from builder import __version__
from builder.judge.throughput import describe_throughput
from builder.progress import human_size
from builder.report.gather import Report


def render_html(report: Report) -> str:
    return _render("page.html", report, jinja2.Environment(autoescape=True))


def render_markdown(report: Report) -> str:
    return _render("summary.md", report, jinja2.Environment(finalize=_as_markdown_text))


def _render(template: str, report: Report, environment: jinja2.Environment) -> str:
    def pull_command(image: str) -> str:
        return f"{'docker pull' if report.in_registry else 'build-images run'} {shlex.quote(image)}"

    environment.loader = jinja2.PackageLoader("builder.report")
    environment.undefined = jinja2.StrictUndefined
    environment.trim_blocks = environment.lstrip_blocks = environment.keep_trailing_newline = True
    environment.filters |= {"size": human_size, "pull_command": pull_command, "throughput": describe_throughput}
    counts = Counter(square.mark for cell in report.cells for square in cell.squares)
    text = environment.get_template(template).render(report=report, counts=counts, version=__version__)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]", "?", text)


def _as_markdown_text(value: object) -> str:
    # Character references mean the same inside Markdown and inside its HTML.
    return re.sub(
        r"[\\`*_\[\]<>&|~#$!@]|:(?=//)|(?<=www)\.", lambda mark: f"&#{ord(mark[0])};", " ".join(str(value).split())
    )
