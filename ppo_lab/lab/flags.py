"""Every setting of a run, as a flag. Imports neither torch nor SB3."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ppo_lab.core.errors import UsageError
from ppo_lab.core.settings import check_settings
from ppo_lab.lab import values
from ppo_lab.lab.values import Reader, optional


@dataclass(frozen=True)
class Flag:
    name: str
    reader: Reader
    default: Any
    help: str
    many: bool = False
    """Takes several values."""

    @property
    def spelling(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def is_switch(self) -> bool:
        return isinstance(self.default, bool) or self.reader in (values.boolean, values.switch)

    def read(self, value: Any, label: str | None = None) -> Any:
        try:
            if self.many:
                items = value if isinstance(value, list) else [] if value is None else [value]
                return [self.reader(item) for item in items]
            return self.reader(value)
        except UsageError as error:
            raise UsageError(f"{label or self.spelling}: {error}") from None


RUN = (
    Flag("env", values.text, None, "a Gymnasium id, module:id, module:factory, or module:Class of a TensorEnv"),
    Flag("preset", values.optional(values.text), None, "tuned, a2c, or a YAML file in RL Zoo's format; flags win"),
    Flag("total_timesteps", values.whole, 100_000, "environment steps to train for"),
    Flag("callback", values.wrapper, [], "module:factory of an SB3 callback, or {'module:Name': keywords}", many=True),
    Flag("env_seed", optional(values.whole), None, "the first environment's seed; by default --seed, if that is given"),
    Flag("name", values.text, None, "of the run; by default the variant and the flags that were changed"),
    Flag("runs_dir", values.text, "runs", "where runs/<env>/<name>/seed-<n> starts"),
    Flag("progress", values.boolean, True, "show progress"),
)
KEEPING = (
    Flag("checkpoint_seconds", optional(values.number), 300, "the time between checkpoints, or none"),
    Flag("checkpoint_steps", optional(values.whole), None, "the steps between checkpoints"),
    Flag("eval_episodes", values.whole, 10, "the episodes of an evaluation, which ends the run; 0 for none"),
    Flag("eval_every", optional(values.whole), None, "also evaluate after this many steps, and keep the best model"),
)
REMOTE = (
    Flag("remote", values.text, [], "addresses at which `ppo-lab serve` has the environment", many=True),
    Flag("remote_keys", values.text, None, "the folder of CURVE keys"),
    Flag("remote_insecure", values.boolean, False, "go beyond loopback without keys"),
    Flag("remote_timeout", values.number, 30.0, "seconds to wait for a server"),
)
# For a stored run, whose own values serve where none is given.
REMOTE_AGAIN = tuple(replace(flag, default=None, help=f"{flag.help}; by default the run's") for flag in REMOTE)
MODEL = (
    Flag("net_arch", values.widths, None, "hidden widths, such as 256,256 or 'dict(pi=[64], vf=[256])'"),
    Flag("activation", values.activation, None, "a layer of torch.nn, such as relu, or module:Class"),
    Flag("init", values.one_of("orthogonal", "xavier", "torch"), None, "orthogonal, as in SB3, xavier or torch"),
    Flag("extractor", values.named_object, None, "module:Class of a features extractor"),
    Flag("extractor_kwargs", optional(values.keywords), None, "keywords for the extractor"),
)
# The key of `policy_kwargs` that each of those sets.
POLICY_KEYWORDS = {
    "net_arch": "net_arch",
    "activation": "activation_fn",
    "init": "ortho_init",
    "extractor": "features_extractor_class",
    "extractor_kwargs": "features_extractor_kwargs",
}
ENVIRONMENT = (
    Flag("n_envs", values.whole, 1, "environments stepped together"),
    Flag("backend", values.text, "sync", "sync, workers or tensor"),
    Flag("n_workers", optional(values.whole), None, "processes for workers; by default one a core"),
    Flag("env_kwargs", optional(values.keywords), None, "keywords for each environment"),
    Flag("wrappers", values.wrapper, [], "module:Name, or {'module:Name': keywords}", many=True),
    Flag("atari", values.switch, False, "the usual Atari preprocessing; may be given keywords"),
    Flag("frame_stack", values.whole, 1, "observations to stack"),
    Flag("normalize", values.switch, False, "VecNormalize; may be given keywords"),
)
LAB = (
    Flag("variant", values.text, "ppo", "a name or a .py file; a+b combines two"),
    Flag("variant_kwargs", optional(values.keywords), None, "the variant's options, which are flags too"),
    Flag("engine", values.text, "auto", "auto, eager, cpu_kernels, cuda_graph or rehearsal"),
    Flag("batch_values", values.boolean, True, "run the critic once, after collection"),
    Flag("max_mult", values.number, 1, "room to finish running episodes, as a multiple of n-steps"),
    Flag("tail", values.text, "train", "the rows past n-steps: train, drop or pause"),
    Flag("micro_batch_size", optional(values.whole), None, "accumulate gradients in pieces of this size"),
    Flag("precision", values.text, "fp32", "fp32 or bf16"),
)
SB3 = (
    Flag("policy", values.text, None, "MlpPolicy, CnnPolicy, MultiInputPolicy or module:Class; by default what fits"),
    Flag("learning_rate", values.rate, 3e-4, "a number, or lin_3e-4 for a line down to 0"),
    Flag("n_steps", values.whole, 2048, "steps of each environment in a rollout"),
    Flag("batch_size", values.whole_or_all, 64, "samples in a minibatch, or all"),
    Flag("n_epochs", values.whole, 10, "passes over each rollout"),
    Flag("gamma", values.number, 0.99, "discount"),
    Flag("gae_lambda", values.number, 0.95, "GAE's lambda"),
    Flag("clip_range", values.rate, 0.2, "a number, or lin_0.2"),
    Flag("clip_range_vf", optional(values.rate), None, "clip for the critic's values"),
    Flag("normalize_advantage", values.boolean, True, "in each minibatch"),
    Flag("ent_coef", values.number, 0.0, "weight of the entropy bonus"),
    Flag("vf_coef", values.number, 0.5, "weight of the critic's loss"),
    Flag("max_grad_norm", values.number, 0.5, "clip for the gradient's norm"),
    Flag("use_sde", values.boolean, False, "state-dependent exploration"),
    Flag("sde_sample_freq", values.whole, -1, "steps between draws of its noise; -1 is once a rollout"),
    Flag("rollout_buffer_class", optional(values.named_object), None, "module:Class; runs on SB3's own loop"),
    Flag("rollout_buffer_kwargs", optional(values.keywords), None, "keywords for that class"),
    Flag("target_kl", optional(values.number), None, "end an update early at 1.5 times this KL"),
    Flag("stats_window_size", values.whole, 100, "episodes in the logged means"),
    Flag("tensorboard_log", optional(values.text), None, "a second folder for events, as SB3 writes them"),
    Flag(
        "policy_kwargs",
        optional(values.policy_keywords),
        None,
        "such as 'dict(net_arch=[256, 256], activation_fn=nn.ReLU)'",
    ),
    Flag("verbose", values.whole, 0, "1 prints SB3's tables"),
    Flag("seed", optional(values.whole), None, "by default the lowest that this name has not run yet"),
    Flag("device", values.text, "auto", "auto, cpu, cuda, ..."),
)
GROUPS = {
    "run": RUN,
    "checkpoints and evaluation": KEEPING,
    "environment": ENVIRONMENT,
    "remote environments": REMOTE,
    "networks, over --policy-kwargs": MODEL,
    "PPO Lab": LAB,
    "PPO, as in SB3": SB3,
}
FLAGS = {flag.name: flag for group in GROUPS.values() for flag in group}


def remote_keywords(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the flags for remote environments that are in `settings`, as arguments of `RemoteVecEnv`."""
    names = {flag.name: flag.name.removeprefix("remote_") for flag in REMOTE} | {"remote": "addresses"}
    return {keyword: settings[name] for name, keyword in names.items() if name in settings}


def check(settings: Mapping[str, Any]) -> None:
    """The size of a whole rollout is known only once the environments are."""
    check_settings({name: value for name, value in settings.items() if (name, value) != ("batch_size", "all")})
