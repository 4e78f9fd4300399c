"""An SB3 policy seen as an actor and a critic, with its distributions and spaces."""
