"""PettingZoo's games, in which all agents share one policy. Nothing here imports PettingZoo."""
