"""Lets a CPU pass for a GPU, so that a tensor on the wrong device fails a test on any machine.

Each storage is marked as being on the host or on the "GPU". A tensor reports that as its device, and an operator raises
where CUDA's would on mixed devices. `cuda_graph` then replays as `rehearsal` does. There are no streams and no pools.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ppo_lab.capture.rehearsal import Rehearsal
from ppo_lab.compiler.dispatch import tensors_in

HOST, GPU = torch.device("cpu"), torch.device("cuda", 0)
# These take tensors from both sides, and these take indices from the host.
CROSSING = {"copy_", "_foreach_copy_", "set_", "_has_compatible_shallow_copy_type"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
RealGenerator = torch.Generator


def storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def side(tensor):
    return getattr(storage(tensor), "side", None) or HOST


def side_named(device):
    return GPU if isinstance(device, int) or torch.device(device).type == "cuda" else HOST


def placed(result, device):
    for tensor in tensors_in(result):
        storage(tensor).side = device
    return result


def moved(tensor, device, dtype=None, copy=False):
    return placed(tensor.to(dtype or tensor.dtype, copy=copy or device != side(tensor)), device)


class Operators(TorchDispatchMode):
    """Refuses mixed devices, and puts each result beside its inputs."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, inputs = op.overloadpacket.__name__, tensors_in((args, kwargs or {}))
        sides = set(map(side, inputs))
        if len(sides) > 1 and name not in CROSSING and not self._may_mix(name, args, inputs):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
        result = op(*args, **kwargs or {})
        given = {id(storage(tensor)) for tensor in inputs}
        new = [tensor for tensor in tensors_in(result) if id(storage(tensor)) not in given]
        placed(new, GPU if GPU in sides else HOST if sides else Calls.making_on)
        return result

    @staticmethod
    def _may_mix(name, args, inputs):
        """A kernel can be given a single number from the host, and can be indexed from there."""
        if name in INDEXING:
            return side(args[0]) == GPU and (name == "index" or side(args[2]) == GPU or args[2].ndim == 0)
        writes_to_host = name.endswith("_") and side(inputs[0]) == HOST
        return (
            name not in ("cat", "stack", "equal")
            and not writes_to_host
            and all(x.ndim == 0 for x in inputs if side(x) == HOST)
        )


class Calls(TorchFunctionMode):
    """Follows the calls that name a device, and gives torch the CPU in its place."""

    making_on = HOST
    """Where an operator without inputs puts its result."""

    def __torch_function__(self, fn, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if fn is torch.device or (
            isinstance(fn, torch._ops.OpOverload) and "device" in kwargs
        ):  # it names the real one
            return fn(*args, **kwargs)
        if fn in (Tensor.numpy, Tensor.__array__) and side(args[0]) == GPU and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if fn is Tensor.pin_memory:
            return args[0].clone()
        if fn in (Tensor.cpu, Tensor.cuda):
            return moved(args[0], HOST if fn is Tensor.cpu else GPU)
        if fn in (Tensor.to, Tensor.type_as):
            return self._to(*args, **kwargs)
        asked = None if kwargs.get("device") is None else side_named(kwargs["device"])
        target = asked or (GPU if GPU in map(side, tensors_in((args, kwargs))) else HOST)
        if kwargs.get("generator") is not None and kwargs["generator"].device.type != target.type:
            raise RuntimeError(f"Expected a generator on {target}")
        with mock.patch.object(Calls, "making_on", target):
            result = fn(*args, **kwargs | ({"device": HOST} if asked else {}))
        if fn is torch.as_tensor and asked:
            return moved(result, asked)
        return placed(result, target) if asked or fn in (Tensor.new_tensor, Tensor.__deepcopy__) else result

    @staticmethod
    def _to(tensor, *args, copy=False, **named):
        device, dtype = side(tensor), None
        for value in (*args, *named.values()):
            if isinstance(value, Tensor):
                device, dtype = side(value), value.dtype
            elif isinstance(value, (str, torch.device)):
                device = side_named(value)
            elif isinstance(value, torch.dtype):
                dtype = value
        return moved(tensor, device, dtype, copy)


class Generator(RealGenerator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.side = side_named(device)

    device = property(lambda self: self.side)


class Backend(Rehearsal):
    def staging(self, shape, dtype):
        tensor = torch.zeros(shape, dtype=dtype)
        storage(tensor).is_staging = True
        return tensor


@contextmanager
def fake_gpu(monkeypatch):
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "is_current_stream_capturing": False}
    answers |= {"mem_get_info": (2**35, 2**35), "get_rng_state": torch.zeros(16, dtype=torch.uint8)}
    answers |= dict.fromkeys(("memory_reserved", "memory_allocated", "max_memory_reserved"), 0)
    answers |= dict.fromkeys(("manual_seed", "manual_seed_all", "set_rng_state", "synchronize", "empty_cache"))
    for name, answer in (answers | {"get_device_name": "a fake"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)  # or a CUDA build would start
    monkeypatch.setattr(Tensor, "device", property(side), raising=False)
    monkeypatch.setattr(Tensor, "is_cuda", property(lambda tensor: side(tensor) == GPU), raising=False)
    monkeypatch.setattr(Tensor, "is_cpu", property(lambda tensor: side(tensor) == HOST), raising=False)
    monkeypatch.setattr(Tensor, "is_pinned", lambda tensor: hasattr(storage(tensor), "is_staging"), raising=False)
    monkeypatch.setattr(torch, "Generator", Generator)
    load = torch.load
    monkeypatch.setattr(
        torch,
        "load",
        lambda file, map_location="cpu", **named: placed(load(file, "cpu", **named), side_named(map_location)),
    )
    for name in ("enabled", "deterministic"):  # SB3's seeding sets the second
        monkeypatch.setattr(torch.backends.cudnn, name, False)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr("ppo_lab.engines.captured.engine.Cuda", Backend)
    with Operators(), Calls():
        yield
