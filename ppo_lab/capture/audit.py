"""Checks, before a capture, that replaying a function would do the same as calling it."""

import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ppo_lab.capture.backend import Backend, Capturable
from ppo_lab.capture.guard import Guard
from ppo_lab.capture.tracer import OpTracer
from ppo_lab.capture.trial import Trial
from ppo_lab.errors import UnsupportedError, describe
from ppo_lab.users_code import is_users_file

# Tracing and capturing change settings of the whole process, so models in different threads take turns.
one_at_a_time = threading.RLock()
_TRANSFORMERS = "torch.nn.modules.transformer"


def trial_of(capturable: Capturable, backend: Backend) -> Trial:
    return Trial(capturable.scope, backend.device, generators=capturable.generators, own_draws=True)


def audit(capturable: Capturable, backend: Backend, trial: Trial | None = None) -> OpTracer:
    """Run the function a few times, which also warms it up. Raises `UnsupportedError` if it cannot be captured."""
    with one_at_a_time, _undoing_if_refused(capturable, backend):
        trial = trial or trial_of(capturable, backend)
        last = trace(capturable, backend, trial)
        if capturable.scope.methods or backend.for_gpu:  # the libraries' own code does the same each time
            first = last
            first.writes.clear()
            reads = Guard.of_code(capturable.scope, backend.device)  # only now: the first run may have filled a cache
            last = trace(capturable, backend, trial)
            if (place := first_difference(first, last)) is not None:
                raise UnsupportedError(f"a Python value that changes from call to call at {place}")
            if (reads.changed() or reads.may_print) and (effect := _side_effect(capturable, backend, trial)):
                raise UnsupportedError(effect)
        if any(type(module).__module__ == _TRANSFORMERS for module in capturable.scope.modules()):
            _refuse_hidden_nesting(capturable, backend, trial)
        if backend.device.type != "cpu":
            _refuse_hidden_syncs(capturable, backend, trial, last)
    return last


@contextmanager
def _undoing_if_refused(capturable: Capturable, backend: Backend) -> Iterator[None]:
    """A function that is refused may have changed globals, lists and the like, which only its real calls should.

    It is refused at once if we could not tell.
    """
    reads = Guard.of_code(capturable.scope, backend.device)
    if reads.incomparable and capturable.must_be_comparable:
        raise UnsupportedError(f"your code uses {reads.incomparable}, in which a change cannot be seen")
    try:
        yield
    except Exception as error:
        reads.restore()
        if isinstance(error, torch.OutOfMemoryError):
            raise UnsupportedError(out_of_memory(error)) from error
        raise


def trace(capturable: Capturable, backend: Backend, trial: Trial) -> OpTracer:
    """Run the function once under a tracer, and undo that. Raises `UnsupportedError` if it met a hazard."""
    on_host = _host_tensors(capturable, backend)
    tracer = OpTracer(backend.device, capturable.generators, None, on_host, backend.for_gpu, capturable.read_only)
    with trial:
        try:
            with backend.side_stream(), capturable.context():
                tracer.run(capturable.fn)
        except torch.OutOfMemoryError as error:
            raise UnsupportedError(out_of_memory(error)) from error
        finally:
            tracer.undo()
        drew_on_host, changed = trial.drew_on_host(), trial.attributes.changed_attribute()
    if tracer.hazard is not None and not drew_on_host:
        raise UnsupportedError(tracer.hazard)
    if drew_on_host or changed:
        raise UnsupportedError(
            _side_effect(capturable, backend, trial) or f"a change to the Python attribute {changed}"
        )
    return tracer


def out_of_memory(error: torch.OutOfMemoryError) -> str:
    """The reason for running out of memory. Of torch's long message, only the first two sentences are kept."""
    return f"the device ran out of memory ({'. '.join(str(error).split('. ')[:2])})"


def _refuse_hidden_nesting(capturable: Capturable, backend: Backend, trial: Trial) -> None:
    """Torch's transformers avoid nested tensors while their calls are watched, and then give other results."""
    tracer = OpTracer(backend.device, capturable.generators)
    with trial, backend.side_stream(), capturable.context(), warnings.catch_warnings(action="ignore"):
        try:
            tracer.run(capturable.fn, sees_calls=False)
        finally:
            tracer.undo()
    for hazard in tracer.hazards:
        if hazard.startswith("a nested tensor"):
            raise UnsupportedError(f"{hazard}, which TransformerEncoder makes unless enable_nested_tensor=False")


def _refuse_hidden_syncs(capturable: Capturable, backend: Backend, trial: Trial, earlier: OpTracer) -> None:
    """Run the function without the tracer, as the capture will, and have the device report any wait for it.

    The tracer cannot see a wait inside an operator. It also hides some: under it, backward formulas such as that of
    `prod` take a branch that needs no wait. `earlier` traced an earlier run, and so knows how to undo this one.
    """
    # For an error in the backward pass, anomaly mode warns with the traceback of the forward call.
    with trial, warnings.catch_warnings(record=True, action="always") as warned:
        try:
            anomaly_mode = torch.autograd.detect_anomaly(check_nan=False)
            with backend.side_stream(), capturable.context(), anomaly_mode, backend.forbidding_syncs():
                capturable.fn()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            frames = re.findall(r'File "(.+)", line (\d+)', str(warned[-1].message) if warned else "")
            lines = [f"{file}:{line}" for file, line in frames if is_users_file(file)]
            if lines:
                raise UnsupportedError(f"a host sync in the backward pass of {lines[-1]}") from error
            raise UnsupportedError(f"a host sync inside an operator: {describe(error)}") from error
        finally:
            earlier.undo()


def first_difference(one: OpTracer, other: OpTracer) -> str | None:
    """The file and line at which two runs first differed in what a graph would freeze, or None."""
    if one.frozen == other.frozen:
        return None
    pairs = zip(one.frozen, other.frozen, strict=False)
    index = next((index for index, (a, b) in enumerate(pairs) if a != b), -1)
    # Prefer the user's line: after a branch, one of the runs may have gone straight on into a library.
    places = [run.places[index] for run in (other, one) if run.places]
    return next((place for place in places if is_users_file(place.rpartition(":")[0])), places[0])


def _host_tensors(capturable: Capturable, backend: Backend) -> set[int]:
    """In a rehearsal, the ids of the tensors that `module.to("cuda")` would leave on the host. On a GPU, none."""
    plain = {
        id(value)
        for module in capturable.scope.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor)
    }
    return plain if backend.device.type == "cpu" else set()


def _side_effect(capturable: Capturable, backend: Backend, trial: Trial) -> str | None:
    """Run the function line by line, and undo that. Describes the first thing that it does beside its operators."""
    tracer, found, printed = OpTracer(backend.device), None, False
    last = "an unknown line"

    def effect() -> str | None:
        if trial.drew_on_host():
            return "random numbers from Python or NumPy"
        if (name := attributes.changed_attribute()) is not None:
            return f"a change to the Python attribute {name}"
        return "printing" if printed else "a change to a Python value" if reads.changed() else None

    def on_call(frame: FrameType, event: str, function: Any) -> None:
        nonlocal printed
        printed |= function is print and event == "c_call"

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal found, last
        if found or not is_users_file(frame.f_code.co_filename):
            return None
        if event != "call" and (what := effect()) is not None:
            found = f"{what} at {last}"
        if event == "line":
            last = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        return on_line

    debugger, profiler = sys.gettrace(), sys.getprofile()
    with backend.side_stream(), trial, capturable.context():
        # These are made here, since the context itself may change what they guard.
        attributes, reads = Guard.of_attributes(capturable.scope), Guard.of_code(capturable.scope, backend.device)
        sys.settrace(on_line)
        sys.setprofile(on_call)
        try:
            tracer.run(capturable.fn)
        finally:
            sys.settrace(debugger)
            sys.setprofile(profiler)
            tracer.undo()
        return found or ((what := effect()) and f"{what} inside a library's layer")
