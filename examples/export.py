"""Export a trained agent to one ONNX file, which takes observations as the env gives them, by name.

    python examples/export.py --source runs/mine --output agent.onnx

A plain observation is the input `observations`. A Dict or a Tuple has an input for each part, such as `arm/angle` or
`0`. Each input has its space's type and shape, after a batch axis. One-hots, normalising and action scaling are inside
the graph, and the output `actions` holds the likeliest actions in the env's units.
"""

import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import Tensor, nn


@dataclass(kw_only=True)
class Args:
    """Export a run of one of the four main scripts, or of ppo_pixels.py."""

    source: Path
    """a run folder, or a .pt file in it"""
    output: Path = Path("agent.onnx")
    """the file to write"""
    script: str | None = None
    """the module that trained the agent, if that was an edited copy"""


def export(agent: Any, path: str | Path) -> dict[str, Tensor]:
    """Write the agent that `load_agent` gave. Returns an example of each input, by name."""
    model = PixelPolicy(agent) if hasattr(agent, "reader") else Policy(agent)
    inputs = {}
    for keys, space in model.spaces.items():
        name = "/".join(map(str, keys)) or "observations"
        if name in [*model.extra_inputs, *model.outputs]:
            name = f"observations/{name}"
        if name in inputs or not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
            raise ValueError(f"cannot make an input of {name}, a {space}: rename or convert it in a wrapper")
        # The examples have two rows, since a batch of 1 would stay fixed at 1.
        inputs[name] = torch.tensor(np.zeros((2, *(space.shape or ())), space.dtype))
    inputs |= model.extra_inputs
    torch.onnx.export(
        model.eval(),
        (list(inputs.values()),),
        path,
        input_names=list(inputs),
        output_names=model.outputs,
        dynamic_shapes=[[{0: torch.export.Dim.DYNAMIC}] * len(inputs)],
        external_data=False,
        verbose=False,
    )
    return inputs


def leaves(space: Any, keys: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    """Every space inside Dicts and Tuples, with the keys that lead to it, in the order in which they are flattened."""
    if isinstance(space, Dict | Tuple):
        for key, part in space.items() if isinstance(space, Dict) else enumerate(space):
            yield from leaves(part, (*keys, key))
    else:
        yield keys, space


def flatten(space: Any, values: Tensor) -> Tensor:
    """`gym.spaces.flatten` in torch, from (B, *space.shape) to (B, flat size)."""
    values = values.reshape(values.shape[0], -1)
    if isinstance(space, Discrete | MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, Discrete) else space.nvec).tolist()
        choices = zip(values.long().split(1, 1), np.ravel(space.start).tolist(), sizes, strict=True)
        values = torch.cat([choice == torch.arange(start, start + size) for choice, start, size in choices], 1)
    return values.double()


class Policy(nn.Module):
    """An agent of the main scripts. One that was trained with --action-mask takes the mask as its last input."""

    def __init__(self, agent: Any) -> None:
        super().__init__()
        self.agent, self.spaces, self.outputs = agent, dict(leaves(agent.observation_space)), ["actions"]
        self.extra_inputs = {"action_mask": torch.ones(2, agent.mask_dim, dtype=torch.int8)} if agent.mask_dim else {}

    def forward(self, inputs: list[Tensor]) -> Tensor:
        parts = [flatten(space, values) for space, values in zip(self.spaces.values(), inputs, strict=False)]
        masks = [(mask != 0).double() for mask in inputs[len(parts) :]]
        return self.agent(torch.cat(parts + masks, 1))


class PixelPolicy(nn.Module):
    """An agent of ppo_pixels.py. Its stacks of past frames go out with each action, and come back in with the next."""

    def __init__(self, agent: Any) -> None:
        from ppo_pixels import LUMA

        super().__init__()
        if agent.reader.skip > 1:
            raise ValueError(f"this agent holds each action for {agent.reader.skip} steps, which one graph cannot do")
        self.agent, self.spaces, self.luma = agent, dict(leaves(agent.observation_space)), torch.tensor(LUMA)
        stacks = {f"stack_{index}": stack for index, stack in enumerate(agent.empty_stacks(2))}
        self.extra_inputs = stacks | {"starts": torch.ones(2, dtype=torch.bool)}
        self.outputs = ["actions", *(f"next_{name}" for name in stacks)]

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        given, reader = dict(zip(self.spaces, inputs, strict=False)), self.agent.reader
        *stacks, starts = inputs[len(given) :]
        parts = []
        for (keys, layout), stack in zip(reader.images.items(), stacks, strict=False):
            pixels = given[keys].movedim((layout.axis + 1, layout.axis + 2), (1, 2))  # the channels go last
            if layout.to_grey:
                pixels = pixels.to(self.luma.dtype) @ self.luma
                pixels = pixels.round() if stack.dtype == torch.uint8 else pixels
            parts.append(pixels.reshape(-1, *layout.shape).to(stack.dtype))
        if reader.vectors:
            parts.append(torch.cat([flatten(space, given[keys]) for keys, space in reader.vectors.items()], 1))
        actions, stacks = self.agent(parts, stacks, starts)
        return actions, *stacks


def main() -> None:
    args = tyro.cli(Args)
    sys.path.append(str(Path.cwd()))  # where an edited copy is
    try:
        file = args.source / "checkpoint.pt" if args.source.is_dir() else args.source
        script = importlib.import_module(args.script or torch.load(file, weights_only=True)["script"])
        agent = script.load_agent(args.source)
    except Exception as error:  # a file that is no checkpoint fails in many ways
        print(f"Error: cannot open {args.source}: {error}", file=sys.stderr)
        sys.exit(2)
    try:
        inputs = export(agent, args.output)
    except (ValueError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    for name, example in inputs.items():
        print(f"Input {name}: {example.numpy().dtype}, shape {['batch', *example.shape[1:]]}")
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
