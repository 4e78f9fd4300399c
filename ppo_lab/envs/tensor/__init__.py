"""Tensor environments: stateless environments whose many copies, or replicas, are tensors on the training device."""
