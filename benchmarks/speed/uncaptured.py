"""What `auto` still gains over `eager` when a variant's loss calls `.item()`, and so cannot be captured."""

from pathlib import Path
from statistics import median

from benchmarks.common import cores, publish, table
from benchmarks.speed.contenders import request_for
from benchmarks.speed.turns import Contender, Schedule, engines_text, race, ratio_text, warm

VARIANT = str(Path(__file__).with_name("item_variant.py"))
NETWORKS = ("ELU", "tanh")
HEADER = ("network", "`auto`, steps/s", "`eager`, steps/s", "times, median (range)", "engines of `auto`")


def contender(network: str, engine: str) -> Contender:
    request = request_for("elu-4", "PPO Lab", cores())
    settings = request["settings"] | {"variant": VARIANT, "engine": engine}
    return Contender(request | {"settings": settings, "resize": {"network": network}})


def row(network: str) -> list[str]:
    auto, eager = race(contender(network, "auto"), contender(network, "eager"), Schedule())
    rates = (f"{median(side.rates):,.0f}" for side in (auto, eager))
    return [network, *rates, ratio_text(auto.rates, eager.rates), engines_text(auto.engines)]


def main() -> None:
    warm(contender(network, "auto") for network in NETWORKS)
    publish("uncaptured", table(HEADER, [row(network) for network in NETWORKS]))


if __name__ == "__main__":
    main()
