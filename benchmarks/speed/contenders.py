"""The rows of `make bench`: who trains on each workload, and with which settings."""

from typing import Any

from benchmarks.common import ROOT

PEERS: dict[str, dict[str, Any]] = {
    "SB3": {"contender": "sb3"},
    "SBX": {"contender": "sbx"},
    "rejax": {"contender": "rejax"},
    "sb3-contrib": {"contender": "sb3_contrib"},
    "RLtools": {"contender": "rltools"},
    "rsl_rl": {"contender": "rsl_rl"},
    "SB3 on SubprocVecEnv": {"contender": "sb3", "backend": "subproc"},
}
ALONE = "environments alone"
# Without a backend we step SB3's own environments, as a script does that only changes its import.
OURS: dict[str, dict[str, Any]] = {
    "PPO Lab": {},
    "PPO Lab, `ppo_split_optim`": {"settings": {"variant": "ppo_split_optim"}},
    "PPO Lab, `spo`": {"settings": {"variant": "spo"}},
    "PPO Lab, `ppo_kl_penalty`": {"settings": {"variant": "ppo_kl_penalty"}},
    "PPO Lab, a user's variant": {"settings": {"variant": str(ROOT / "benchmarks" / "speed" / "user_variant.py")}},
    "PPO Lab, `sync`": {"backend": "sync"},
    "PPO Lab, `workers`": {"backend": "workers"},
    "PPO Lab, `bf16`": {"settings": {"precision": "bf16"}},
    "PPO Lab, `tensor`": {"backend": "tensor"},
}
CONTENDERS = {
    "cartpole-1": ["SB3", "SBX", *list(OURS)[:5]],
    "cartpole-8": ["SB3", "SBX", "rejax", "PPO Lab", "PPO Lab, `sync`", "PPO Lab, `tensor`"],
    **{name: ["SB3", "PPO Lab"] for name in ("elu-4", "extractor-4", "subclass-4", "gsde-4")},
    **{name: ["sb3-contrib", "PPO Lab"] for name in ("masked-4", "lstm-8", "lstm-1")},
    "pendulum-4": ["SB3", "RLtools", "PPO Lab, `sync`", "PPO Lab, `tensor`"],
    "cheetah-8": ["SB3", "SBX", "PPO Lab", "PPO Lab, `sync`"],
    **{name: ["SB3", "PPO Lab, `sync`"] for name in ("hopper-8", "ant-8", "humanoid-8")},
    "cartpole-1024": ["SB3", "SBX", "rejax", "PPO Lab, `tensor`"],
    "robot-512": ["rsl_rl", "PPO Lab"],
    **{name: ["SB3", "PPO Lab"] for name in ("minatar-16", "impala-16")},
    "pong-16": ["SB3", "SB3 on SubprocVecEnv", "PPO Lab", "PPO Lab, `workers`", "PPO Lab, `bf16`"],
}


def our_rows(workload: str) -> list[str]:
    return [name for name in CONTENDERS[workload] if name in OURS]


def request_for(workload: str, name: str, threads: int) -> dict[str, Any]:
    """The keywords of `benchmarks.measure.measure` for one row, on the CPU."""
    request = PEERS.get(name) or {"contender": "alone" if name == ALONE else "ours", **OURS.get(name, {})}
    settings = request.get("settings", {}) | {"device": "cpu"}
    return request | {"workload": workload, "threads": threads, "settings": settings}
