"""The `Trial`: a context in which the user's code can run without leaving a trace."""

import threading
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ppo_lab.capture.guard import Guard
from ppo_lab.capture.search import Scope
from ppo_lab.compiler.dispatch import new_tensors, storage_of, tensors_in, written_by
from ppo_lab.utils.snapshots import RngState, TensorCopy


class Trial:
    """Leaving it puts back the owners' attributes, buffers and gradients, `tensors`, and the random generators.

    They return to what they were when it was made, and it can be entered any number of times.

    Other threads may draw random numbers meanwhile. A draw from Python's or NumPy's generator that the scope's code
    cannot have made is neither reported nor undone. With `own_draws`, the same holds for torch's generator on a CPU.
    """

    def __init__(
        self,
        scope: Scope,
        device: torch.device,
        tensors: Iterable[Tensor] = (),
        generators: Iterable[torch.Generator] = (),
        own_draws: bool = False,
        reads: Guard | None = None,
        all_writes: bool = False,
    ) -> None:
        """`reads` is `Guard.of_code` of the scope, if that has been made already.

        With `all_writes`, it puts back every tensor that an operator writes, such as a plain attribute or a global.
        """
        self._writes = _SavedWrites() if all_writes else None
        self._scope, self._device, self._reads = scope, device, reads
        self.attributes = Guard.of_attributes(scope)
        modules, tensors = scope.modules(), list(tensors)
        self._tensors = TensorCopy(dict.fromkeys([*(x for module in modules for x in module.buffers(False)), *tensors]))
        tensors += [parameter for module in modules for parameter in module.parameters(False)]
        self._grads = {tensor: tensor.grad for tensor in tensors if tensor.is_leaf}
        self._global = RngState(device)
        self._draws = None
        generators = [*generators, *self.attributes.torch_generators]
        if own_draws and device.type == "cpu" and not self._may_use_global_generators:
            self._draws = _OwnDraws()
            generators.append(self._draws.generator)
        self._generators = [(generator, generator.get_state()) for generator in generators]

    def __enter__(self) -> Self:
        if self._draws is not None:
            self._draws.__enter__()
        if self._writes is not None:
            self._writes.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        if self._writes is not None:
            self._writes.__exit__(*error)
        if self._draws is not None:
            self._draws.__exit__(*error)
        while self._writes is not None and self._writes.copies:
            self._writes.copies.pop().restore()
        self.attributes.restore()
        self._tensors.restore()
        for tensor, grad in self._grads.items():
            tensor.grad = grad
        for generator, state in self._generators:
            generator.set_state(state)
        if self.drew_on_host():
            self._global.restore_host()
        if self._draws is None:
            self._global.restore_torch()

    def drew_on_host(self) -> bool:
        """Whether the code has drawn from Python's or NumPy's global generator."""
        return self._global.host_advanced() and (threading.active_count() == 1 or self._may_use_global_generators)

    def drew(self) -> bool:
        """Whether it has drawn from one of the global generators, or from one that it holds."""
        held = any(not torch.equal(generator.get_state(), state) for generator, state in self._generators)
        return held or self.drew_on_host() or (self._draws is None and self._global.torch_advanced())

    def had_effects(self) -> bool:
        """Whether it has drawn random numbers, or changed an attribute or a tensor."""
        copies = [self._tensors, *(() if self._writes is None else self._writes.copies)]
        return self.drew() or any(copy.differs() for copy in copies) or self.attributes.changed()

    @cached_property
    def _may_use_global_generators(self) -> bool:
        reads = Guard.of_code(self._scope, self._device) if self._reads is None else self._reads
        return reads.may_use_global_generators


class _SavedWrites(TorchDispatchMode):
    """Copies each tensor that existed before, ahead of an operator that writes to it."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: list[TensorCopy] = []
        self._new: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.copies += [TensorCopy([x]) for x in written_by(op, args, kwargs) if storage_of(x) not in self._new]
        output = op(*args, **kwargs)
        self._new.update(map(storage_of, new_tensors(output, tensors_in((args, kwargs))).values()))
        return output


class _OwnDraws(TorchDispatchMode):
    """Makes this thread's operators draw from a copy of torch's default generator, which no other thread advances."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.default_generator.clone_state()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        if any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
            return op(*args, **kwargs)
        if (overload := _taking_a_generator(op)) is not None:
            return overload(*args, **kwargs | {"generator": self.generator})
        shared = torch.get_rng_state()  # this operator knows only the default generator, so lend that our state
        torch.set_rng_state(self.generator.get_state())
        try:
            return op(*args, **kwargs)
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(shared)


@cache
def _taking_a_generator(op: Any) -> Any:
    """The overload of a random operator that has the same arguments and a generator, or None."""

    def arguments(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments if each.name != "generator"]

    for overload in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        if arguments(overload) == arguments(op) and len(overload._schema.arguments) > len(arguments(op)):
            return overload
    return None
