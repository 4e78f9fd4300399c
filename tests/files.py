"""Writing the user's files, and reading a run's."""

import csv
import json

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

DUAL_CLIP = '''"""A floor under the surrogate where the advantage is negative."""

import torch

import ppo_lab


class DualClip(ppo_lab.Variant):
    floor: float = 1.01

    def surrogate(self, batch):
        clipped = super().surrogate(batch)
        return torch.where(batch.advantage < 0, torch.max(clipped, self.floor * batch.advantage), clipped)


if __name__ == "__main__":
    ppo_lab.main(DualClip)
'''


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def config(folder):
    return json.loads((folder / "config.json").read_text())


def curves(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def episodes(folder):
    with open(folder / "episodes.csv") as file:
        return [(int(row["timesteps"]), float(row["return"]), int(row["length"])) for row in csv.DictReader(file)]


def arms(root):
    with open(root / "comparison/arms.csv", newline="") as file:
        return {row["arm"]: row for row in csv.DictReader(file)}
