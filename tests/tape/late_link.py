"""A stand-in for the side stream, on CPU, that makes each copy as late as a real one could."""

import contextlib
from collections import deque
from unittest import mock

import torch

from fxstruct._tape import offload


class LateLink:
    """A copy happens only when something waits for it, so a missing wait gives wrong values."""

    device = torch.device("cpu")

    def __init__(self):
        self.pending, self.log = deque(), []

    def computing(self):
        return self

    def make_room(self, nbytes):
        return True

    def host_pieces(self, nbytes):
        self.outward = torch.empty(nbytes, dtype=torch.uint8).chunk(2)
        return self.outward

    def release_unused(self, host_bytes):
        """Nothing here is pinned."""

    def copy(self, targets, sources):
        self.log.append("out" if targets is vars(self).pop("outward", None) else "in")
        self.pending += ((target.fill_(255), source) for target, source in zip(targets, sources, strict=True))
        return self.pending[-1]

    def wait_event(self, event):
        self.log.append("wait")
        while any(event is queued for queued in self.pending):
            with torch._C._DisableTorchDispatch(), torch.no_grad():
                torch.Tensor.copy_(*self.pending.popleft())


@contextlib.contextmanager
def offloading_on_cpu():
    link = LateLink()
    with mock.patch.multiple(offload, link_to=lambda device: link, SMALLEST_OFFLOAD=1):
        yield link
