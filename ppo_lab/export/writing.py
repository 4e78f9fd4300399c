"""Exports a policy to ONNX or for `torch.export.load`, checks the result against `predict`, and writes it."""

from __future__ import annotations

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecNormalize
from torch.distributions import Distribution

from ppo_lab.errors import UsageError, describe
from ppo_lab.export.check import Arrays, made_up_inputs, predicted, require_agreement, require_fitting_normalizer
from ppo_lab.export.module import ExportedPolicy, Parts
from ppo_lab.runs.files import atomic_write
from ppo_lab.utils.trees import leaves, tree_map

if TYPE_CHECKING:
    from ppo_lab.algorithm import PPO

# The graph is traced at the first batch size, and checked at the others.
_TRACED, _CHECKED = 3, (200, 1)
_OPSET = 18
Runner = Callable[[Arrays], list[np.ndarray]]


def export(model: PPO, normalizer: VecNormalize | None, raw: Parts, out: Path) -> tuple[Arrays, Arrays]:
    """Write `out` in the format of its suffix. Returns the inputs and the outputs of one observation, by name."""
    require_fitting_normalizer(model, normalizer)
    cases = [made_up_inputs(model, normalizer, raw, n) for n in _CHECKED]
    expected = [predicted(model, normalizer, inputs) for inputs in cases]
    example, batch = made_up_inputs(model, normalizer, raw, _TRACED), torch.export.Dim.DYNAMIC
    shapes = {name: tree_map(lambda _, axis=int(name in "hc"): {axis: batch}, each) for name, each in example.items()}
    module = ExportedPolicy(model, normalizer, raw).eval().requires_grad_(False)
    with _exporting():
        program = torch.export.export(module, *_arguments(example), dynamic_shapes=shapes, strict=False)
        _forget_paths(program)
        data, run = _as_onnx(program, example, list(expected[0])) if out.suffix.lower() == ".onnx" else _as_pt2(program)
        found = list(map(run, cases))
    for outputs, wanted in zip(found, expected, strict=True):
        require_agreement(outputs, wanted)
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(out) as file:
        file.write(data)
    return _by_name(cases[-1]), dict(zip(expected[-1], found[-1], strict=True))


def _forget_paths(program: torch.export.ExportedProgram) -> None:
    """Each node notes the files and the lines that it was traced from."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            for name in ("stack_trace", "from_node"):
                node.meta.pop(name, None)


def _as_onnx(program: torch.export.ExportedProgram, example: Arrays, outputs: list[str]) -> tuple[bytes, Runner]:
    import onnxruntime

    names = list(_by_name(example))
    converted: Any = torch.onnx.export(
        program, input_names=names, output_names=outputs, opset_version=_OPSET, dynamo=True, verbose=False
    )
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()
    data = converted.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    return data, lambda inputs: session.run(outputs, _by_name(inputs))


def _as_pt2(program: torch.export.ExportedProgram) -> tuple[bytes, Runner]:
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()

    def run(inputs: Arrays) -> list[np.ndarray]:
        args, keywords = _arguments(inputs)
        return [output.detach().numpy() for output in leaves(loaded(*args, **keywords))]

    return file.getvalue(), run


def _arguments(inputs: Arrays) -> tuple[tuple[Any], dict[str, Any]]:
    """The observation goes first, and the others by keyword."""
    tensors = {name: tree_map(torch.tensor, each) for name, each in inputs.items()}
    return (tensors.pop("obs"),), tensors


def _by_name(inputs: Arrays) -> Arrays:
    seen = inputs["obs"]
    named = {f"obs.{key}": part for key, part in seen.items()} if isinstance(seen, dict) else {"obs": seen}
    return named | {name: each for name, each in inputs.items() if name != "obs"}


@contextmanager
def _exporting() -> Iterator[None]:
    """Torch's exporters print pages of notes and graphs. Only the cause of a failure is of use here."""
    validates, disabled = Distribution._validate_args, logging.root.manager.disable
    Distribution.set_default_validate_args(False)  # a check would branch on a tensor's values
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise UsageError(f"Torch cannot export this policy: {describe(cause).splitlines()[0][:400]}") from error
    finally:
        Distribution.set_default_validate_args(validates)
        logging.disable(disabled)
