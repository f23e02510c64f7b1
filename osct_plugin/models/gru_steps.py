"""torch's GRU, from inputs that are projected already, so that an image's part is projected only once."""

from typing import Any

import torch
from torch import Tensor

from osct_plugin import devices


def step(from_input: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    """The next state (rows, width), and then what its gradient needs.

    Args:
        from_input: (rows, 3 * width), the input's share of the reset gate, the update gate and the candidate.
        weight, bias: project the state to its own share of those.
    """
    width = hidden.size(1)
    input_gates, input_candidate = from_input.split([2 * width, width], dim=1)
    state_gates, state_candidate = devices.linear(hidden, weight, bias).split([2 * width, width], dim=1)
    reset, update = (input_gates + state_gates).sigmoid().chunk(2, dim=1)
    candidate = torch.addcmul(input_candidate, reset, state_candidate).tanh()
    return candidate.lerp(hidden.to(candidate.dtype), update), reset, update, candidate, state_candidate


class AllSteps(torch.autograd.Function):
    """Equals a loop over `step` from a state of zeros, for `from_input` (length, rows, 3 * width).

    Autograd would add to the weight's gradient at every step. Here that is one product, after the loop.
    """

    @staticmethod
    def forward(ctx: Any, from_input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        hidden, steps = from_input.new_zeros(from_input.size(1), weight.size(1)), []
        with devices.weights_held_still(weight):
            for part in from_input:
                steps.append(step(part, hidden, weight, bias))
                hidden = steps[-1][0]
        states, *gates = map(torch.stack, zip(*steps, strict=True))
        ctx.save_for_backward(weight, states, *gates)
        return states

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weight, states, reset, update, candidate, state_candidate = ctx.saved_tensors
        before = torch.cat([torch.zeros_like(states[:1]), states[:-1]])
        # The slopes of a state, in each of the three sums that go into a sigmoid or the tanh.
        in_candidate = (1 - update) * (1 - candidate.square())
        in_update = (before - candidate) * update * (1 - update)
        in_reset = in_candidate * state_candidate * reset * (1 - reset)

        to_state = gradient.clone(memory_format=torch.contiguous_format)
        to_projection = torch.stack([in_reset, in_update, in_candidate * reset], dim=2)
        for position in reversed(range(len(states))):
            here = to_projection[position].mul_(to_state[position].unsqueeze(1))
            if position:
                earlier = to_state[position - 1].addcmul_(to_state[position], update[position])
                earlier.addmm_(here.flatten(1), weight)
        to_input = torch.cat([to_projection[:, :, :2].flatten(2), in_candidate * to_state], dim=2)
        rows = to_projection.flatten(2).flatten(0, 1)
        return to_input, rows.T @ before.flatten(0, 1), rows.sum(dim=0)
