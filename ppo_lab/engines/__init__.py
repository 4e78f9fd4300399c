"""The engines, which run the networks, and the choice among them. `interfaces.py` says what an engine must do."""
