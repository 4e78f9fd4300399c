"""The `cuda_graph` engine, and `rehearsal`, which is the same code over a recorder."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ppo_lab.core import maths
from ppo_lab.core.engine import Acted, Job
from ppo_lab.core.errors import Unsuited, on_made_up_data
from ppo_lab.core.networks import Networks
from ppo_lab.core.recipe import Recipe
from ppo_lab.core.samples import Rollout
from ppo_lab.core.simulator import Rig
from ppo_lab.core.trees import Tree, leaves, length, tree_map
from ppo_lab.engines.graphs.audit import audit
from ppo_lab.engines.graphs.cuda import Cuda
from ppo_lab.engines.graphs.graph import Graph
from ppo_lab.engines.graphs.inference import Act, Advantages, Values
from ppo_lab.engines.graphs.rehearsal import Rehearsal
from ppo_lab.engines.graphs.rolling import Roll
from ppo_lab.engines.graphs.shelf import Shelf
from ppo_lab.engines.graphs.stepper import GraphStepper

_MOST_RECAPTURES = 2
# Past this many samples the launches no longer matter, and a graph would keep 50 bytes for each.
_MOST_CAPTURED_ADVANTAGES = 2**19
_TRACED_EACH_TIME = (
    "Your code can read %s, in which a change cannot be seen. So it is traced again before each stage, which is slow."
)
log = logging.getLogger("ppo_lab")


@dataclass(frozen=True)
class Sizes:
    n_envs: int
    max_rows: int
    chunk_rows: int
    micro_batch_size: int | None
    rollout_bytes: int
    may_pad: bool
    """Whether the critic gives an observation the same value in any batch."""


class GraphEngine:
    """Captures each function when it is first needed, on real inputs."""

    def __init__(
        self, name: str, networks: Networks, recipe: Recipe, sizes: Sizes, with_values: bool, may_decline: bool
    ) -> None:
        self.name = name
        self._networks = networks
        self._recipe = recipe
        self._sizes = sizes
        self._with_values = with_values
        self._shelf = Shelf(networks, (Cuda if networks.device.type == "cuda" else Rehearsal)(networks.device))
        self._verified: set[object] = set()
        self._may_decline = may_decline
        self._recaptures: Counter[str] = Counter()
        self._warned_of_tracing = False

    def check(self, stage: str, jobs: Sequence[Job]) -> None:
        networks, shelf = self._networks, self._shelf
        if networks.opaque:
            raise Unsuited(networks.opaque)
        if stage == "update" and self._sizes.rollout_bytes > shelf.backend.free_bytes() / 2:
            raise Unsuited(f"a rollout of {self._sizes.rollout_bytes / 2**30:.3g} GiB is too large for the device")
        with on_made_up_data(), self._recipe.untouched(networks):
            networks.policy.set_training_mode(stage == "update")
            example = networks.example(self._sizes.n_envs)
            if stage == "update":
                for job in jobs:
                    GraphStepper(job, shelf, self._recipe, self._sizes.micro_batch_size).audit()
            elif stage == "values":
                audit(Values(shelf, example, self._sizes.n_envs).work, shelf.backend)
            else:
                shelf.follow_noise()
                audit(Act(shelf, tree_map(Tensor.cpu, example), self._with_values).work, shelf.backend)

    def start_rollout(self) -> None:
        self._shelf.tidy()
        self._verified = set()

    def act(self, observations: Tree, with_values: bool) -> Acted:
        self._shelf.follow_noise()
        key = ("act", with_values, self._shelf.modes(), *[leaf.dtype for leaf in leaves(observations)])
        self._verify(key)
        return self._shelf.get(key, lambda: Act(self._shelf, observations, with_values))(observations)

    def check_rig(self, rig: Rig, with_values: bool) -> None:
        if not any(isinstance(item, Roll) for item in self._shelf.items.values()):
            with self._recipe.untouched(self._networks):
                self._networks.policy.set_training_mode(False)
                audit(Roll(self._shelf, rig, with_values).work, self._shelf.backend)

    def roll(self, rig: Rig, with_values: bool) -> None:
        self._shelf.follow_noise()
        key: Any = ("roll", rig, with_values, self._shelf.modes(), rig.simulator.marks())
        self._verify(key, rig.simulator.runs_users_code)
        self._shelf.get(key, lambda: Roll(self._shelf, rig, with_values))()

    def values(self, observations: Tree) -> Tensor:
        sizes = self._sizes
        chunk = min(sizes.chunk_rows, sizes.max_rows * sizes.n_envs)
        few = min(sizes.n_envs, chunk)
        n = length(observations)
        rows = max(n, few if n <= few else chunk) if sizes.may_pad else n
        key = ("values", rows, self._shelf.modes(), *[leaf.dtype for leaf in leaves(observations)])
        self._verify(key)
        return self._shelf.get(key, lambda: Values(self._shelf, observations, rows))(observations)

    def advantages(self, rollout: Rollout) -> Tensor:
        rows, n_envs = max(len(rollout.rewards), self._sizes.max_rows), rollout.rewards.shape[1]
        if rollout.rewards.is_cuda and rows * n_envs > _MOST_CAPTURED_ADVANTAGES:
            return maths.gae(**vars(rollout))
        return self._shelf.get(("advantages", rows), lambda: Advantages(self._shelf, rows, n_envs))(rollout)

    def stepper(self, job: Job) -> GraphStepper:
        shelf, phase = self._shelf, job.phase
        trained = tuple(map(id, phase.parameters))
        key = ("update", phase.name, phase.terms, trained, job.coefficients.clip_range_vf is None, shelf.modes())
        known = shelf.items.get(key)
        if known is not None and not known.fits(job):
            shelf.clear()
        elif known is not None and (place := self._went_stale(known.graph_with_users_code(job))) is not None:
            self._recapture(place, _MOST_RECAPTURES, "Keep it in the variant's state or in a buffer to spare that.")
        stepper = shelf.get(key, lambda: GraphStepper(job, shelf, self._recipe, self._sizes.micro_batch_size))
        stepper.start(job)
        return stepper

    def _verify(self, key: object, users_env: bool = False) -> None:
        """A user's layer may read Python values from anywhere. Once a rollout, see that they are the captured ones."""
        if (self._networks.stock and not users_env) or key in self._verified:
            return
        self._verified.add(key)
        item = self._shelf.items.get(key)
        if item is not None and (place := self._went_stale(item.graph)) is not None:
            # It may have changed in mid-rollout, and may again, so `auto` takes no second chance.
            self._recapture(place, 0, "A change in mid-rollout takes effect at once only if the value is in a buffer.")

    def _went_stale(self, graph: Graph | None) -> str | None:
        if graph is None:
            return None
        if graph.incomparable and not self._warned_of_tracing:
            self._warned_of_tracing = True
            log.warning(_TRACED_EACH_TIME, graph.incomparable)
        return graph.went_stale()

    def _recapture(self, place: str, allowed: int, advice: str) -> None:
        self._shelf.clear()
        self._recaptures[advice] += 1
        if self._may_decline and self._recaptures[advice] > allowed:
            raise Unsuited(f"a Python value that changes during training, read at {place}")
        if self._recaptures[advice] == 1:
            log.warning("A Python value read at %s has changed, so the graphs are captured again. %s", place, advice)
