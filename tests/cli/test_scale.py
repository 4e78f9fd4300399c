import pytest

from ppo_lab.cli.commands.scale import Measurement, doubling, recommend
from tests.cli.helpers import lab


@pytest.mark.parametrize(
    ("rate", "free", "last", "reason", "best"),
    [
        (lambda n: min(n, 64), 1e9, 256, "stopped rising", 64),
        (lambda n: n, 1000, 512, "1,024 replicas would run out of memory", 512),
        (lambda n: n, 1e9, 4096, "--max-envs", 4096),
    ],
)
def test_doubling_stops_for_a_reason(rate, free, last, reason, best):
    *measurements, why = doubling(lambda n: Measurement(n, rate(n), n, free), 16, 5000)
    assert (measurements[-1].n_envs, recommend(measurements)) == (last, best)
    assert reason in why


def test_the_command_prints_a_table_and_writes_nothing(here, capsys):
    assert lab("scale --env CartPole-v1 --max-envs 64 --seconds 0") == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[1:]] == ["replicas", "16", "32", "64", "Stopped:", "Recommended:"]
    assert not list(here.iterdir())
