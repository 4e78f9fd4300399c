"""What is stored and read back: model files, run folders and checkpoints, with evaluation and resuming."""
