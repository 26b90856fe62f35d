"""Reads the runs of earlier releases, up to format 4. A script imports this file only when it meets one.

`script` is the module of the script that calls. A run opens with the settings that make its agent act as it did, and
goes on with today's update. CHANGELOG.md lists the formats.
"""

import ast
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from PIL import Image
from torch import nn

Saved = dict[str, Any]  # a checkpoint, or only its "script" and "settings"


def upgraded(script: Any, saved: Saved) -> Saved:
    """In today's format, except for what only `fitted` can add."""
    if saved.get("format_version", 0) > script.FORMAT_VERSION:
        raise script.UsageError("that run has a newer format than this script reads")
    settings = saved.get("settings", {})
    writer = (
        "ppo_pixels" if "image_size" in settings else "grpo_language" if "task" in settings else saved.get("script")
    )
    if writer is None:
        raise script.UsageError("that file was written by another program: open it with that one")
    if writer != script.SCRIPT and {writer, script.SCRIPT} & {"ppo_pixels", "grpo_language"}:
        raise script.UsageError(f"that file was written by {writer}.py: open it with that one")
    if writer == "grpo_language":
        return language_run(saved)
    saved = pixel_run(script, saved) if writer == "ppo_pixels" else vector_run(script, saved)
    settings = saved["settings"]
    settings["log_info"] = [key for key in settings.get("log_info", ()) if key not in script.OWN_NAMES]
    rise = 1.0 if saved.get("eases_in_from") is None else 0.0
    return {"first_step": 0, "rise": rise} | saved


def vector_run(script: Any, saved: Saved) -> Saved:
    """A run of one of the four main scripts."""
    writer, retired = saved["script"], ("stagger", "recompute_adv", "freeze_norm")
    settings = {name: value for name, value in saved["settings"].items() if name not in retired}
    if "check_env" not in settings:  # formats 1 and 2
        implied = {"check_env": False, "fallback_limit": 1000, "max_memory_gb": 1024.0, "init_gain": math.sqrt(2)}
        implied |= {"noise_steps": 1} if writer == "grpo_cartpole" else {"noise_steps": 1, "critic_norm": False}
        settings = implied | settings | {"vectorization": settings["vectorization"].replace("auto", "sync")}
        if settings.get("reward_scaling") == "tanh":
            settings["reward_scaling"] = "numpy:tanh"  # not stretched
    if writer in ("ppo_continuous", "hybrid_grpo") and saved.get("format_version", 0) < 4 and "window" not in settings:
        settings |= {"window": 1, "soap_dim": 0, "steer_kl": 0.0, "hold_noise": False, "bound_coef": 0.0}
        if "optimizer" in saved:  # the actor's weights and then the critic's were in one group
            (group,) = saved["optimizer"]["param_groups"]
            count = sum(name.startswith("actor.") for name in saved["agent"])
            parts = group["params"][:count], group["params"][count:]
            saved["optimizer"]["param_groups"] = [group | {"params": part} for part in parts]
    if "agent" in saved and "refocus" not in settings and settings.get("norm_reward") is False:
        saved["agent"]["return_moments.std"].fill_(1)  # it was measured, but was not the critic's unit
    if settings.get("paper") and writer == script.SCRIPT:
        settings = script.PAPER | settings
    return saved | {"settings": settings}


def language_run(saved: Saved) -> Saved:
    """Only the folders that had no number differ from today's."""
    if "rows" in saved:
        last = saved["rows"][-1]
        saved |= {"iteration": len(saved["rows"]), "global_step": last["global_step"], "wandb_id": saved["id"]}
        saved["train_seconds"] = last["global_step"] / last["charts/SPS"]
    return saved | {"script": "grpo_language", "settings": {"demonstrations": False} | saved["settings"]}


def pixel_run(script: Any, saved: Saved) -> Saved:
    """It keeps the env, the resizing and the stacks that it trained with."""
    if "muon_rate" not in saved["settings"]:
        return saved
    settings = {"min_image_side": 5, "window": 1} | saved["settings"]
    settings["trunk_rate"] = settings.pop("muon_rate") / 5  # steps of about the same size
    settings.pop("advantage_floor", None)
    if "check_env" not in settings:
        settings = pixel_settings(script, settings)
    if "states" in saved:
        random_state = torch.Generator().manual_seed(settings["seed"] + saved["global_step"]).get_state()
        args = script.Args(**vars(script.Args()) | settings)
        saved |= pixel_states(script, saved["states"], args) | {"random_state": random_state}
    saved.pop("muon", None)  # the mean of the trunk's last ten gradients, which SOAP finds anew
    return saved | {"script": "ppo_pixels", "settings": settings}


def pixel_settings(script: Any, old: dict[str, Any]) -> dict[str, Any]:
    """Any Atari id stood for its plain game in ALE's vector env, which also took --env-kwargs."""
    settings, keywords = old | {"check_env": False, "max_memory_gb": 1024.0}, json.loads(old["env_kwargs"])
    settings["balance_gradients"] = False
    is_plain_game = old["env_id"].startswith(("ALE/", "ale_py:"))
    with script.open_env(
        script.Args(env_id=old["env_id"], env_kwargs="{}" if is_plain_game else old["env_kwargs"])
    ) as env:
        if script.emulator(env) is None or env.spec is None:
            return settings | {"fallback_limit": 27_000}
        name = env.spec.kwargs["game"].title().replace("_", "")
    settings |= {"frame_stack": keywords.get("stack_num", 4), "frame_skip": keywords.get("frameskip")}
    now_flags = "noop_max", "use_fire_reset", "maxpool", "episodic_life"
    settings |= {key: keywords[key] for key in now_flags if key in keywords} | {"stack_padding": "zero"}
    of_game = "max_num_frames_per_episode", "full_action_space", "continuous", "continuous_action_threshold"
    keywords = {key: keywords[key] for key in of_game if key in keywords}
    if f"{name}NoFrameskip-v4" in gym.registry:
        return settings | {"env_id": f"{name}NoFrameskip-v4", "env_kwargs": json.dumps(keywords)}
    keywords |= {"frameskip": 1, "repeat_action_probability": 0.25 * old["sticky_actions"]}
    return settings | {"env_id": f"ALE/{name}-v5", "env_kwargs": json.dumps(keywords)}


def pixel_states(script: Any, states: list[dict], args: Any) -> dict[str, Any]:
    """The same function in today's network. What it never saw, a fourth channel or an edge, gets weights of 0."""
    old, adam, _ = states
    with script.make_env(args) as env, script.seeded(0):
        agent, is_game = script.Agent(env, args), script.emulator(env) is not None
    (image,), (encoder,) = agent.reader.images.values(), agent.trunk.encoders
    depth, size = old["trunk.0.weight"].shape[1] // args.frame_stack, args.image_size
    colours = torch.eye(image.shape[2], depth)  # the share of each of today's channels in each old one
    if depth == 1 and image.shape[2] == 4:
        colours[:3, 0] = torch.tensor(script.LUMA)
    colours = torch.block_diag(*[colours] * args.frame_stack)

    new = agent.state_dict() | {name: old[name] for name in old if name.startswith(("critic", "return_moments"))}
    layers = {f"trunk.{index}": f"trunk.encoders.0.network.{index}" for index in (0, 2, 4)}
    layers |= {"trunk.7": "trunk.joint.0", "trunk.8": "trunk.joint.1", "actor": "actor.network"}
    new |= {f"{layers[layer]}.{kind}": old[f"{layer}.{kind}"] for layer in layers for kind in ("weight", "bias")}
    new["trunk.encoders.0.network.0.weight"] = torch.einsum("oiyx,ji->ojyx", old["trunk.0.weight"], colours)
    side, extra = 1 + (size - 18) // 8, int(encoder.margin > 0)
    joint = old["trunk.7.weight"].unflatten(1, (-1, side, side))
    new["trunk.joint.0.weight"] = nn.functional.pad(joint, (0, extra, 0, extra)).flatten(1)
    order = list(range(1, 11))  # Adam's first parameter was log_std, which even discrete actions had
    if isinstance(agent.actor, script.GaussianActor):
        new["actor.log_std"] = old["log_std"]
        order.insert(6, 0)
    adam["state"] = {index: adam["state"][before] for index, before in enumerate(order)}
    adam["param_groups"][0]["params"] = list(range(len(order)))

    # Images were stretched from their bounds to 256 levels, and all channels had one spread.
    low, high = (float(image.space.low.min()), float(image.space.high.max())) if image.space.is_bounded() else (0, 1)
    level, spread = (high - low) / 255, (old["observation_moments.std"].square().mean() + 1).sqrt()
    encoder.moments.count.copy_(old["observation_moments.count"])
    encoder.moments.mean.copy_(low + level * (old["observation_moments.mean"] @ colours.T.sign()).double())
    encoder.moments.std.fill_(level * float(spread))
    for weights in () if is_game else (encoder.rows, encoder.columns):  # Pillow resized them
        identity = Image.fromarray(np.eye(weights.shape[1], dtype=np.float32))
        weights.copy_(torch.tensor(np.array(identity.resize((identity.width, size), Image.Resampling.BOX))))
    return {"agent": new, "optimizer": adam}


def fitted(script: Any, saved: Saved, agent: Any, env: gym.Env) -> Saved:
    """Add the description of the spaces, and the buffers that the agent has gained, which are as in a new one."""
    recorded = {name: saved[name] for name in layout(env) if name in saved}
    if "pictures" in recorded:
        recorded["pictures"] = true_pictures(recorded["pictures"])
    spaces = None
    of_env = {name: x for name, x in saved["settings"].items() if name in ("env_id", "env_kwargs", "wrappers")}
    with suppress(Exception), script.make_env(script.Args(**of_env)) as own:
        if recorded.items() <= layout(own).items():  # or else its code has changed since
            spaces = script.describe_spaces(own)
    for name, ours in layout(env).items() if spaces is None else ():
        if recorded.get(name, ours) != ours:
            difference = f"it has the {name} {recorded[name]}, and this env has {ours}"
            raise script.UsageError(f"the saved agent does not fit this env's spaces: {difference}")

    state = agent.state_dict()
    gained = {name: state[name] for name in state if name.startswith(("advantage_mo", "actor.centre", "actor.radius"))}
    weights = gained | saved["agent"]
    if spaces in (None, agent.spaces) and any(name.startswith("actor.") for name in weights.keys() ^ state.keys()):
        raise script.UsageError("that agent comes from a file with another network or policy: open it with that one")
    return {"answers": []} | saved | {"agent": weights, "spaces": spaces or agent.spaces}


def layout(env: gym.Env) -> dict[str, Any]:
    """What format 4 recorded of the spaces. Earlier ones have a part of it, or nothing."""
    space: Any = env.action_space
    is_box, parts = isinstance(space, gym.spaces.Box), dict(leaves(env.observation_space))
    boxes = [part for part in parts.values() if np.ndim(getattr(part, "high", 0)) > 1]
    pictures = [f"{x.shape} in {x.low.min():g}..{x.high.max():g}" for x in boxes if x.high.max() in (1, 255)]
    sizes = getattr(space, "nvec", getattr(space, "n", 0))
    if isinstance(space, gym.spaces.MultiBinary):
        sizes = np.full(space.shape, 2)
    return {
        "choices": None if is_box else np.ravel(sizes).tolist(),
        "keys": ["/".join(map(str, path)) for path in parts if path],
        "pictures": true_pictures(pictures),
        "action_bounds": np.array([space.low, space.high] if is_box else getattr(space, "start", 0)).tolist(),
        "action_parts": [(*path, gym.spaces.flatdim(x)) for path, x in leaves(env.unwrapped.action_space) if path],
    }


def true_pictures(pictures: list[str]) -> list[str]:
    """Format 4 took even a small table for a picture."""
    return [text for text in pictures if sum(side >= 5 for side in ast.literal_eval(text.split(" in ")[0])) >= 2]


def leaves(space: gym.Space, path: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    """Every space inside Dicts and Tuples, with the keys that lead to it."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key, part in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            yield from leaves(part, (*path, key))
    else:
        yield path, space
