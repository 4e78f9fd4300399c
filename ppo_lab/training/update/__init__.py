"""The update: its phases, their optimizers, and the minibatch loop."""
