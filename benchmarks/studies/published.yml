# The settings under which returns are published for sb3-contrib: by RL Zoo for LSTMs, and by its own docs for masks.

CartPoleNoVel-v1:
  policy: MlpLstmPolicy
  n_timesteps: 1e5
  n_envs: 8
  n_steps: 32
  batch_size: 256
  n_epochs: 20
  learning_rate: lin_1e-3
  clip_range: lin_0.2
  gamma: 0.98
  gae_lambda: 0.8
  policy_kwargs: &small "dict(lstm_hidden_size=64, net_arch=[64], activation_fn=nn.ReLU, ortho_init=False)"
  normalize: true

PendulumNoVel-v1:
  policy: MlpLstmPolicy
  n_timesteps: 1e5
  n_envs: 4
  n_steps: 1024
  learning_rate: 1e-3
  gamma: 0.9
  use_sde: true
  sde_sample_freq: 4
  policy_kwargs: *small
  normalize: true

MountainCarContinuousNoVel-v0:
  policy: MlpLstmPolicy
  n_timesteps: 3e5
  n_envs: 8
  n_steps: 1024
  batch_size: 256
  learning_rate: 7.77e-5
  clip_range: 0.1
  gamma: 0.9999
  gae_lambda: 0.9
  ent_coef: 0.00429
  vf_coef: 0.19
  max_grad_norm: 5
  use_sde: true
  sde_sample_freq: 8
  policy_kwargs: "dict(lstm_hidden_size=32, net_arch=[64], ortho_init=False)"
  normalize: true

InvalidActions-v0:
  action_masks: true
  n_timesteps: 5000
  gamma: 0.4
