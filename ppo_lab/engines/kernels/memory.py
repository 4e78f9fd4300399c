"""Gives the kernels memory that torch cannot free while they use it.

Sharing a tensor moves its storage and frees the old one, and a `multiprocessing.Queue` does that from its own thread.
So the kernels only ever get NumPy arrays that we keep alive. Usually the tensor is rebound to use its array's memory,
and nothing needs copying. Any other tensor is copied to its array before the kernels read, and back after they write.
"""

from collections.abc import Sequence
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

# The arrays that tensors were rebound to, by address.
_arrays: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()


class Mirror:
    """An array for each of some contiguous float32 tensors, and the copying that keeps the two equal.

    Rebinding a tensor would cut it off from its views. So a tensor that has views is not rebound, unless `ignore_views`
    is set.
    """

    def __init__(self, tensors: Sequence[Tensor], ignore_views: bool = False) -> None:
        self._tensors = list(tensors)
        found = [_array_for(tensor, ignore_views) for tensor in tensors]
        self.arrays = [array for array, _ in found]
        self.addresses = [address for _, address in found]
        self.follow_moves()

    def follow_moves(self) -> None:
        """List in `elsewhere` the tensors that do not use their array's memory, and so need copying."""
        self.elsewhere: list[tuple[Tensor, Tensor]] = []
        found = list(map(Tensor.data_ptr, self._tensors))
        if found != self.addresses:
            rows = zip(self._tensors, self.arrays, found, self.addresses, strict=True)
            self.elsewhere = [(tensor, torch.from_numpy(array)) for tensor, array, now, own in rows if now != own]

    def copy_in(self) -> None:
        """Call before the kernels read."""
        for tensor, array in self.elsewhere:
            array.copy_(tensor.data)

    def copy_out(self) -> None:
        """Call after the kernels write."""
        if torch.storage._share_memory_map:
            # Another thread is moving a storage, and may have copied it before the write. Wait for it to arrive.
            for lock in list(torch.storage._share_memory_map.values()):
                with lock:
                    pass
        self.follow_moves()
        for tensor, array in self.elsewhere:
            tensor.data.copy_(array)


def aligned(*shape: int) -> np.ndarray:
    """An empty float32 array that starts on a cache line, which torch's allocator gives and NumPy's does not."""
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()


def _array_for(tensor: Tensor, ignore_views: bool) -> tuple[np.ndarray, int]:
    """The array that the tensor lies in or a new copy of the tensor, and its address."""
    address = tensor.data_ptr()
    array = _arrays.get(address)
    if array is not None and array.shape == tensor.shape:
        return array, address
    array = aligned(*tensor.shape)
    copy = torch.from_numpy(array).copy_(tensor.detach())
    if not tensor.is_shared() and (ignore_views or not _has_views(tensor)):
        tensor.data = copy
        _arrays[copy.data_ptr()] = array
    return array, copy.data_ptr()


def _has_views(tensor: Tensor) -> bool:
    """Whether another tensor or a NumPy array may use the same memory. NumPy makes a storage not resizable."""
    storage = tensor.untyped_storage()
    return not storage.resizable() or torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor, and `storage`
