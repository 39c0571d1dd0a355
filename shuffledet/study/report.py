"""Writes a comparison as HTML, Markdown, LaTeX, CSV, JSON and figures."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from shuffledet import __version__
from shuffledet.files import write_text
from shuffledet.report.pages import address, templates
from shuffledet.settings.schema import Role, keys
from shuffledet.study import repeat, tables, wording
from shuffledet.study.analysis import Comparison, Comparisons
from shuffledet.study.examples import Example
from shuffledet.study.figures import Figures, colour
from shuffledet.study.folder import Study
from shuffledet.study.gather import Evidence
from shuffledet.study.request import setting_text, without


def write_report(
    comparison: Comparison, evidence: Evidence, paths: Sequence[Path], examples: Sequence[Sequence[Example]]
) -> None:
    out, settings = comparison.out, evidence.groups[0].settings
    out.mkdir(parents=True, exist_ok=True)
    write_text(out / "scores.csv", tables.scores_csv(comparison))
    figures = Figures(comparison, evidence.groups)
    shown = {key: value for key, value in without(settings, keys(Role.COMMON)).items() if value is not None}
    context = {
        "comparison": comparison,
        "seed_rows": tables.seed_rows(comparison),
        "figures": {name: address("svg+xml", svg) for name, svg in figures.save(out / "figures").items()},
        "classes_shown": len(figures.classes),
        "examples": examples,
        "model": setting_text("model", settings.get("model") or settings.get("weights")),
        "method": wording.method(comparison, settings),
        "settings": shown,
        "commands": repeat.commands(evidence, paths),
        "machines": list(dict.fromkeys(name for study in evidence.studies for name in study.machines)),
    }
    _write(comparison, [comparison], "report", context)


def write_overview(whole: Comparisons, studies: Sequence[Study]) -> None:
    """The report of several datasets, which links to each one's own."""
    links = [quote(Path(os.path.relpath(part.report, whole.out)).as_posix()) for part in whole.datasets]
    methods = [
        wording.method(p, study.arms[0].settings) for p, study in zip(whole.datasets, studies, strict=True)
    ]
    context = {
        "parts": list(zip(whole.datasets, links, methods, strict=True)),
        "command": repeat.ablate_command(*studies),
    }
    _write(whole, whole.datasets, "overview", context)


def _write(
    result: Comparison | Comparisons, parts: Sequence[Comparison], page: str, context: dict[str, Any]
) -> None:
    write_text(result.out / "report.json", json.dumps(result.to_json(), indent=1))
    write_text(result.out / "results.csv", tables.results_csv(*parts))
    pages = templates("shuffledet.study")
    pages.filters |= {
        "tex": tables.latex_text,
        "md": tables.markdown_text,
        "short": repeat.short,
        "colour": colour,
    }
    shared = {"verdicts": tables.verdict_table(*parts), "scores": tables.scores_table(*parts)}
    context = context | shared | {"wording": wording, "version": __version__}
    for name, template in {
        "report.html": f"{page}.html",
        "report.md": f"{page}.md",
        "table.tex": "table.tex",
    }.items():
        write_text(result.out / name, pages.get_template(template).render(context))
