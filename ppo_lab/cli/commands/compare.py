"""Group runs into arms, and say which differ from the baseline: with a table, curves, and a test."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ppo_lab.analysis.arms import Arm, group, read_runs
from ppo_lab.cli.parser import Parser
from ppo_lab.errors import UsageError, unknown
from ppo_lab.runs.files import atomic_write
from ppo_lab.settings import readers
from ppo_lab.settings.schema import SETTINGS, Setting

_OWN = (
    Setting("baseline", readers.text, None, "the arm to test the others against; by default ppo with the fewest flags"),
    Setting("total_timesteps", readers.whole, None, "only the runs that asked for this many steps"),
    Setting("out", readers.text, "comparison", "the folder for the tables and the curves"),
)
_METHOD = "Verdicts: Welch's test of the mean final return against the baseline's, with Holm's correction, at 5%."


def command(argv: Sequence[str], prog: str) -> None:
    parser = Parser(prog, __doc__)
    parser.add_argument("folders", nargs="*", type=Path, default=[Path("runs")], help="runs, or folders above them")
    args = parser.read_values(argv, _OWN)
    runs, notes = read_runs(args["folders"])
    if (steps := args["total_timesteps"]) is not None:
        kept = [run for run in runs if run.config["settings"]["total_timesteps"] == steps]
        if not kept:
            raise UsageError(f"No run asked for {steps:,} steps.")
        notes += [f"Left out: {len(runs) - len(kept)} runs that asked for other steps."] * (len(kept) < len(runs))
        runs = kept
    envs, repeats = group(runs)
    if args["baseline"] not in (None, *(names := [arm.name for arms in envs.values() for arm in arms])):
        raise unknown("baseline", args["baseline"], names)
    _report(
        {env: _baseline_first(arms, args["baseline"]) for env, arms in envs.items()},
        notes + repeats,
        Path(args["out"]),
    )


def _baseline_first(arms: list[Arm], name: str | None) -> list[Arm]:
    """Put the baseline first. Unless it is named, it is the `ppo` arm with the fewest settings changed."""

    def baseline_rank(arm: Arm) -> tuple[int, ...]:
        changed = sum(value != SETTINGS[key].default for key, value in arm.settings.items() if key in SETTINGS)
        return arm.name != name, arm.settings.get("variant") != "ppo", arm.name.count(","), changed, len(arm.name)

    first = min(arms, key=baseline_rank)
    return [first, *(arm for arm in arms if arm is not first)]


def _report(envs: Mapping[str, list[Arm]], notes: list[str], out: Path) -> None:
    from ppo_lab.analysis import curves, tables

    rows = {env: tables.arm_rows(arms) for env, arms in envs.items()}
    markdown = ""
    for env, found in rows.items():
        shown = tables.for_reading(found)
        markdown += f"## {tables.markdown_text(env)}\n\n{tables.as_markdown(shown)}\n"
        _print_table(tables.printable(env), shown)
    for line in (*notes, _METHOD):
        print(tables.printable(line))
        markdown += f"{tables.markdown_text(line)}\n\n"
    texts = {
        "arms.md": markdown,
        "arms.csv": tables.as_csv([{"env": env} | row for env, found in rows.items() for row in found]),
        "runs.csv": tables.as_csv([row for env, arms in envs.items() for row in tables.run_rows(env, arms)]),
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        with atomic_write(out / name) as file:
            file.write(text.encode())
    figure = curves.draw(envs)
    for kind in ("png", "svg"):
        with atomic_write(out / f"curves.{kind}") as file:
            figure.savefig(file, format=kind, dpi=110)
    print(f"Wrote {', '.join(texts)}, curves.png and curves.svg in {out}")


def _print_table(title: str, rows: list[dict[str, str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(name, overflow="fold") for name in rows[0])
    table = Table(*columns, title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row.values()))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)
