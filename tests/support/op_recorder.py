"""Records the calls of this library's `torch.library` ops."""

from torch.utils._python_dispatch import TorchDispatchMode


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fla":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))
