"""A comparison as text, CSV and files."""

import csv
import io
import math
import os
import re
import textwrap
from pathlib import Path

from dcl_fast.comparing.comparison import Comparison, Row, spread
from dcl_fast.runs.files import write_text
from dcl_fast.runs.tables import WIDTH, tabulated
from dcl_fast.runs.text import printable

_CSV_SCORES = "independent", "dcl", "gain", "exported", "independent_ensemble"


def _number(value: float, form: str) -> str:
    return "-" if math.isnan(value) else f"{value:{form}}"


class Report(Comparison):
    """What `dcl.compare` returns: `rows`, `verdict`, and a table when it is printed."""

    def _cells(self, row: Row, decimals: int) -> dict[str, str]:
        results, form = self.results[row.arm], f".{decimals}f"
        mean, deviation = (self.unit * each for each in spread(row.scores))
        member = spread(result.member() for result in results)[0] if row.kind == "dcl" else math.nan
        return {
            "method": row.method,
            "score": _number(mean, form) + f" ± {deviation:{form}}" * math.isfinite(deviation),
            "a member": _number(self.unit * member, form),
            "samples": _number(row.samples, ",.0f"),
            "steps": _number(row.steps, ",.0f"),
            "seconds": _number(row.seconds, ",.0f" if row.seconds >= 100 else ".2f"),
        }

    def table(self, style: str = "simple") -> str:
        """In one of tabulate's styles, with a caption and the verdict."""

        def text(words: str) -> str:
            words = printable(words).replace("\n", "\\n")
            if style == "github":
                return re.sub(r"[\\`*_<>\[\]|&#!~$]", r"\\\g<0>", words)
            return textwrap.fill(words, WIDTH)

        rows, seeds = self.rows, len(self.seeds)
        least = min((abs(row.score) for row in rows if 0 < abs(row.score) < math.inf), default=1)
        decimals = 2 if self.unit == 100 else min(8, max(0, 3 - math.floor(math.log10(least))))
        over = f"± is the standard deviation over {seeds} seeds" if seeds > 1 else "one seed"
        caption = (
            f"{self.title} {self.score}{' in %' * (self.unit == 100)} at the end; {over}. Steps "
            "follow one another, and seconds are of training alone."
        )
        notes = []
        for arm, results in self.results.items():
            failures = [result.failure for result in results if result.failure]
            notes += [
                f"{arm.name} {why} on {failures.count(why)} seed(s)." for why in set(failures)
            ]
            if lost := sum(math.isnan(score) for result in results for score in result.members):
                notes.append(f"{arm.name}: {lost} member(s) diverged, and are left out.")
        cells = tabulated([self._cells(row, decimals) for row in rows], 1, style)
        return "\n\n".join([text(caption), cells, *map(text, [*notes, self.verdict])])

    def __repr__(self) -> str:
        return self.table()

    def _csv_row(self, row: Row) -> dict[str, object]:
        arm, results, alone = row.arm, self.results[row.arm], self.results[self.independent]
        scores = {"independent": row.scores}
        if row.kind == "dcl":
            theirs, ours = [r.member(arm.work) for r in alone], [r.member() for r in results]
            gains = [b - a for a, b in zip(theirs, ours, strict=True)]
            ensembles = [result.ensembles.get(arm.work, math.nan) for result in alone]
            scores = dict(
                zip(_CSV_SCORES, (theirs, ours, gains, row.scores, ensembles), strict=True)
            )
        numbers: dict[str, float] = {}
        for name in (*_CSV_SCORES, "score"):
            values = row.scores if name == "score" else scores.get(name, [math.nan])
            numbers[name], numbers[f"{name}_std"] = (self.unit * x for x in spread(values))
        numbers |= {"samples": row.samples, "steps": row.steps, "seconds": row.seconds}
        beta, every = arm.beta_and_every if row.kind == "dcl" else ("0", "")
        return {
            "weighting": arm.weighting * (row.kind == "dcl"),
            "beta": beta,
            "T": every,
            "K": row.work if row.kind in ("dcl", "ensemble") else 1,
            "epochs": next((r.history[-1]["epoch"] for r in results if r.history), ""),
            "seeds": len(self.seeds),
            **{
                name: "" if math.isnan(value) else f"{value:.10g}"
                for name, value in numbers.items()
            },
            "method": row.method,
        }

    def _csv(self) -> str:
        rows = [self._csv_row(row) for row in sorted(self.rows, key=lambda row: row.kind != "dcl")]
        writer = csv.DictWriter(text := io.StringIO(), rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the table as text, Markdown and CSV, and two figures."""
        from dcl_fast.comparing import figures

        (out := Path(folder)).mkdir(parents=True, exist_ok=True)
        write_text(out / "table.txt", self.table() + "\n")
        write_text(out / "table.md", self.table("github") + "\n")
        write_text(out / "table.csv", self._csv())
        stem = "accuracy" if self.score == "accuracy" else "score"
        figures.over_time(self, out / f"{stem}_by_epoch.png")
        figures.by_members(self, out / f"{stem}_by_k.png")
