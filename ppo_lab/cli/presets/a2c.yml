# SB3's A2C at its defaults. In a single step on the whole rollout the ratio is 1, so the clip does nothing.
default:
  n_steps: 5
  batch_size: all
  n_epochs: 1
  learning_rate: 7e-4
  gae_lambda: 1
  normalize_advantage: false
  policy_kwargs: "dict(optimizer_class=optim.RMSprop, optimizer_kwargs=dict(alpha=0.99, eps=1e-5, weight_decay=0))"
