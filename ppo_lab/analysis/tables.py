"""The tables of a comparison, as rows of values, and as text, Markdown and CSV."""

import csv
import io
import math
import re
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

import numpy as np

from ppo_lab.analysis.arms import Arm, differences
from ppo_lab.analysis.verdicts import Verdict, interquartile_mean, verdicts

Row = dict[str, Any]
_CAVEATS = {
    "diverged": "among the runs that survived",
    "failed": "among the runs that survived",
    "stopped early": "with runs that stopped early",
}


def arm_rows(arms: Sequence[Arm]) -> list[Row]:
    """One row for each arm, with its verdict against the first arm, which is the baseline."""
    judged = [Verdict("baseline"), *verdicts(arms[0].returns, [arm.returns for arm in arms[1:]])]
    rows = []
    for arm, verdict, settings in zip(arms, judged, differences(arms), strict=True):
        middle, half = map(float, interquartile_mean(np.array(arm.returns))) if arm.returns else (math.nan, math.nan)
        configs = [run.config for run in arm.scored or arm.runs]
        rates = [config["timesteps"] / config["seconds"] for config in configs if config["seconds"] > 0]
        problems = set() if verdict.p is None else arm.problems.keys() | arms[0].problems.keys()
        caveats = dict.fromkeys(caveat for outcome, caveat in _CAVEATS.items() if outcome in problems)
        rows.append(
            {
                "arm": arm.name,
                "settings": settings,
                "seeds": len(arm.returns),
                "iqm": middle,
                "low": middle - half,
                "high": middle + half,
                "mean": fmean(arm.returns) if arm.returns else math.nan,
                "steps": round(fmean(config["timesteps"] for config in configs)),
                "gradient_steps": round(fmean(config["gradient_steps"] for config in configs)),
                "steps_per_second": round(median(rates)) if rates else math.nan,
                "remarks": ", ".join(f"{count} {outcome}" for outcome, count in sorted(arm.problems.items())),
                "difference": verdict.difference,
                "p": verdict.p,
                "verdict": ", ".join([verdict.word, *caveats]),
            }
        )
    return rows


def run_rows(env: str, arms: Sequence[Arm]) -> list[Row]:
    return [
        {"env": env, "arm": arm.name, "seed": run.config["settings"]["seed"], "fate": run.outcome}
        | {"final_return": run.final_return}
        | {name: run.config[name] for name in ("timesteps", "gradient_steps", "seconds", "error")}
        | {"folder": str(run.folder), "env_seed": run.env_seed}
        for arm in arms
        for run in arm.runs
    ]


def for_reading(rows: Sequence[Row]) -> list[dict[str, str]]:
    """The rows as text, with numbers rounded and empty columns left out."""
    shown = [
        {
            "arm": row["arm"],
            "differs in": " ".join(f"{name}={value}" for name, value in row["settings"].items() if value),
            "seeds": str(row["seeds"]),
            "IQM": _number(row["iqm"]),
            "95% interval": _number(row["low"]) and f"{_number(row['low'])} to {_number(row['high'])}",
            "mean": _number(row["mean"]),
            "steps": f"{row['steps']:,}",
            "gradient steps": f"{row['gradient_steps']:,}",
            "steps/s": "" if math.isnan(row["steps_per_second"]) else f"{row['steps_per_second']:,}",
            "remarks": row["remarks"],
            "verdict": row["verdict"] + ("" if row["p"] is None else f" (p = {row['p']:.2g})"),
        }
        for row in rows
    ]
    return [{name: printable(text) for name, text in row.items() if any(each[name] for each in shown)} for row in shown]


def as_markdown(rows: Sequence[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *([markdown_text(text) for text in row.values()] for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def as_csv(rows: Sequence[Row]) -> str:
    flat = [{name: value for name, value in row.items() if name != "settings"} for row in rows]
    flat = [
        own | {f"setting.{k}": v for k, v in row.get("settings", {}).items()}
        for own, row in zip(flat, rows, strict=True)
    ]
    names, out = list(dict.fromkeys(name for row in flat for name in row)), io.StringIO()
    csv.writer(out).writerows([map(_cell, names), *([_cell(row.get(name)) for name in names] for row in flat)])
    return out.getvalue()


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def markdown_text(text: str) -> str:
    """Escape what Markdown would take for formatting. An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.|:(?=//)", r"\\\g<0>", printable(text))


def _number(value: float) -> str:
    return "" if math.isnan(value) else f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def _cell(value: Any) -> Any:
    """A value for a CSV file. Text that a spreadsheet would run as a formula gets a leading quote."""
    if isinstance(value, str):
        is_formula = value.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-[\d.]+(e[-+]\d+)?", value)
        return "'" * is_formula + printable(value)
    return "" if value is None or math.isnan(value) else value
