"""Finds the arms that several environments share, and puts their scores on one scale."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ppo_lab.analysis.arms import Arm, baseline_among
from ppo_lab.analysis.run import lowest_score


@dataclass(frozen=True)
class Suite:
    """Arms that have scores on the same two or more environments."""

    arms: list[list[Arm]]
    """For each name, its arm on each environment. The baseline comes first."""
    ranges: dict[str, tuple[float, float]]
    """For each environment, the scores that become 0 and 1."""

    def normalized(self, arms: Sequence[Arm]) -> list[np.ndarray]:
        pairs = zip(arms, self.ranges.values(), strict=True)
        return [1 - (high - np.array(arm.scores)) / (high - low or 1) for arm, (low, high) in pairs]


def find_suite(envs: Mapping[str, Sequence[Arm]], baseline: str | None) -> tuple[Suite | None, list[str]]:
    """Arms are matched by name, since their settings may be tuned for each environment. Also returns warnings."""
    scored = {env: {arm.name: arm for arm in arms if arm.scores} for env, arms in envs.items()}
    scored = {env: arms for env, arms in scored.items() if len(arms) > 1}
    if len(scored) < 2:
        return None, []
    names = list(dict.fromkeys(name for env in scored for name in (arm.name for arm in envs[env])))
    shared = [[arms[name] for arms in scored.values()] for name in names if all(name in x for x in scored.values())]
    mixed = [arms for arms in shared if len(set(map(_code, arms)) - {None}) > 1]
    notes = [f"Left out across environments: the variant of {arms[0].name} has other code on some." for arms in mixed]
    shared = [arms for arms in shared if arms not in mixed]
    if len(shared) < 2:
        advice = f"no two arms have scores, under the same names, on each of {', '.join(scored)}"
        return None, [*notes, f"No verdict across environments: {advice}."]
    if missing := [name for name in names if not all(name in arms for arms in scored.values())]:
        notes.append(f"Left out across environments, for lack of scores on some: {'; '.join(missing)}.")
    if others := [env for env in envs if env not in scored]:
        notes.append(f"Left out across environments, with under two arms that have scores: {', '.join(others)}.")
    first = baseline_among([arms[0] for arms in shared], baseline)
    shared.sort(key=lambda arms: arms[0] is not first)
    return Suite(shared, dict(zip(scored, map(_range, zip(*shared, strict=True)), strict=True))), notes


def _range(arms: Sequence[Arm]) -> tuple[float, float]:
    """From an untrained policy's return, or the worst score if that is lower, to the best score.

    With the worst score alone, mere noise between good runs would fill the whole scale.
    """
    scores = [score for arm in arms for score in arm.scores]
    lowest = lowest_score([run for arm in arms for run in arm.scored], arms[0].metric)
    return min(scores if lowest is None else [*scores, lowest]), max(scores)


def _code(arm: Arm) -> tuple[str, ...] | None:
    code = arm.runs[0].record.code
    return None if code is None else (*code.variants_code(), *code.imports_code())
