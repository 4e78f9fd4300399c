# RL Zoo's values (github.com/DLR-RM/rl-baselines3-zoo) for the tasks on which they are set against the defaults.

HalfCheetah-v5:
  n_timesteps: 1e6
  n_steps: 512
  n_epochs: 20
  learning_rate: 2.0633e-5
  clip_range: 0.1
  gamma: 0.98
  gae_lambda: 0.92
  ent_coef: 4.01762e-4
  vf_coef: 0.58096
  max_grad_norm: 0.8
  policy_kwargs: &wide "dict(net_arch=dict(pi=[256, 256], vf=[256, 256]), activation_fn=nn.ReLU, ortho_init=False, log_std_init=-2)"
  normalize: true

Hopper-v5:
  n_timesteps: 1e6
  n_steps: 512
  batch_size: 32
  n_epochs: 5
  learning_rate: 9.80828e-5
  gamma: 0.999
  gae_lambda: 0.99
  ent_coef: 2.29519e-3
  vf_coef: 0.835671
  max_grad_norm: 0.7
  policy_kwargs: *wide
  normalize: true

Walker2d-v5:
  n_timesteps: 1e6
  n_steps: 512
  batch_size: 32
  n_epochs: 20
  learning_rate: 5.05041e-5
  clip_range: 0.1
  ent_coef: 5.85045e-4
  vf_coef: 0.871923
  max_grad_norm: 1
  normalize: true

Swimmer-v5:
  n_timesteps: 1e6
  n_envs: 4
  n_steps: 1024
  batch_size: 256
  learning_rate: 6e-4
  gamma: 0.9999
  gae_lambda: 0.98
  normalize: true

LunarLander-v3:
  n_timesteps: 1e6
  n_envs: 16
  n_steps: 1024
  n_epochs: 4
  gamma: 0.999
  gae_lambda: 0.98
  ent_coef: 0.01
