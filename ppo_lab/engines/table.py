"""The table of engines. It imports none of them, so that `--help` can list their names without importing torch."""

from typing import NamedTuple

STAGES = ("act", "values", "update")


class EngineSpec(NamedTuple):
    """Where to find an engine, and when it may be picked."""

    path: str
    """What makes it from an `EngineContext`, as module:name."""
    device: str | None
    """The type of device that it needs, or None for any."""
    automatic: tuple[str, ...] = STAGES
    """The stages for which `engine="auto"` may pick it."""


# In order of preference. Under "auto", a stage that one engine refuses goes to the next.
ENGINES = {
    "cuda_graph": EngineSpec("ppo_lab.engines.captured.engine:cuda_graph", "cuda"),
    "cpu_graph": EngineSpec("ppo_lab.engines.captured.compiled:cpu_graph", "cpu"),
    # It differs from `cpu_graph` only in the update, whose loss it may leave to plain torch.
    "cpu_kernels": EngineSpec("ppo_lab.engines.captured.compiled:cpu_kernels", "cpu", automatic=("update",)),
    "rehearsal": EngineSpec("ppo_lab.engines.captured.engine:rehearsal", "cpu", automatic=()),
    "eager": EngineSpec("ppo_lab.engines.eager:EagerEngine", None),
}


def candidates(engine: str, device_type: str, stage: str) -> list[str]:
    """The engines to try for a stage, best first, given the `engine` setting."""
    if engine != "auto":
        return [engine]
    return [name for name, spec in ENGINES.items() if stage in spec.automatic and spec.device in (None, device_type)]
