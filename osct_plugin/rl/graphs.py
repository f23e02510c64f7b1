"""A whole forward and backward pass as one CUDA graph. Launching its kernels costs more than they do."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

logger = logging.getLogger(__name__)

Tensors = dict[str, Tensor]
Pass = Callable[[Tensors], tuple[list[Tensor], dict[str, Any]]]
"""Maps a batch to its gradients and its log."""


class ReplayedPass:
    """Keeps one graph, so memory is bounded. Batches are padded to fit it, and a larger one replaces it."""

    SPARE = 1.1

    def __init__(self, compute: Pass, padding: dict[str, tuple[float, int]]) -> None:
        """For each tensor of a batch, `padding` has the value that means nothing, and how many axes vary."""
        self._compute, self._padding = compute, padding
        self._inputs: Tensors = {}
        self._graph: Any = None
        self._outputs: Any = None
        self._failed = False

    def __call__(self, batch: Tensors) -> tuple[list[Tensor], dict[str, Any]]:
        """The gradients last until the next call."""
        # An epoch's last batch has fewer images, and images cannot be padding.
        if self._failed or any(len(batch[name]) < len(part) for name, part in self._inputs.items()):
            return self._compute(batch)
        shapes = {name: self._shape_for(name, part) for name, part in batch.items()}
        padded = {name: _pad(part, shapes[name], self._padding[name][0]) for name, part in batch.items()}
        if shapes != {name: tuple(part.shape) for name, part in self._inputs.items()}:
            self._graph = self._outputs = None
            self._inputs = {name: part.clone() for name, part in padded.items()}
            try:
                self._graph, self._outputs = capture(lambda: self._compute(self._inputs))
            except RuntimeError as error:
                self._failed, self._inputs = True, {}
                logger.warning(f"Updates will run without a CUDA graph, which is slower: {error}")
                return self._compute(batch)
        for name, part in padded.items():
            self._inputs[name].copy_(part)
        self._graph.replay()
        gradients, log = self._outputs
        return gradients, {
            name: value.clone() if torch.is_tensor(value) else value for name, value in log.items()
        }

    def _shape_for(self, name: str, part: Tensor) -> tuple[int, ...]:
        """The graph's shape, with some room to spare along each axis that the tensor has outgrown."""
        shape = [len(part), *self._inputs.get(name, part).shape[1:]]
        for axis in range(1, 1 + self._padding[name][1]):
            if part.size(axis) > shape[axis]:
                shape[axis] = math.ceil(self.SPARE * part.size(axis))
        return tuple(shape)


def _pad(part: Tensor, shape: tuple[int, ...], value: float) -> Tensor:
    after = [room - size for size, room in zip(part.shape, shape, strict=True)]
    return functional.pad(part, [side for extra in reversed(after) for side in (0, extra)], value=value)


def capture(run: Callable[[], Any]) -> tuple[Any, Any]:
    """The graph of `run`, and the outputs that each replay writes."""
    # Libraries set themselves up on their first calls, which must not happen during the capture.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.random.fork_rng([torch.cuda.current_device()]):
        run()
        run()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    # The loader's thread goes on pinning memory meanwhile, which the default mode forbids.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        outputs = run()
    return graph, outputs
