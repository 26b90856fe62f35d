"""For benchmark.sh: name every setting in which a run's folder differs from its command, and exit with 1 if any does.

Standard input holds the commands, each a script and its flags. Every word ends with a NUL, and an empty word ends a
command. Unless --any-code is given, a script that has been edited since counts as a difference too.
"""

import importlib
import json
import os
import sys
from pathlib import Path

import tyro

# These change neither what a run learns nor what it reports.
NOT_SETTINGS = {"run_dir", "resume", "evaluate", "cuda", "capture_video", "render", "max_memory_gb", "check_env"}
NOT_SETTINGS |= {"track", "wandb_project_name", "wandb_entity"}


def differences(file: str, words: list[str]) -> list[str]:
    sys.path.insert(0, str(Path(file).parent))
    script = importlib.import_module(Path(file).stem)
    edits = []
    if script.__name__ == "peers":
        args = tyro.cli(script.Args, args=words)
        asked, found = vars(args), json.loads((args.run_dir / "config.json").read_bytes())
    else:
        try:
            args = script.parse_args(words)
            saved = script.load_args(args.run_dir)
        except script.UsageError as error:
            return [str(error)]
        asked, found = (script.plain_settings(x) | {"env_kwargs": script.env_keywords(x)} for x in (args, saved))
        then = json.loads(Path(args.run_dir, "config.json").read_bytes()).get("versions", {}).get("checksum")
        now = script.config_of(args)["versions"]["checksum"]
        if then != now and "--any-code" not in sys.argv:
            edit = f"{Path(file).name} has changed since (checksum {then}, now {now})"
            edits.append(f"{args.run_dir} was trained by other code: {edit}. --any-code counts it all the same")
    return edits + [
        f"{args.run_dir} has --{name.replace('_', '-')} {found.get(name)}, but the command has {asked[name]}"
        for name in asked
        if name not in NOT_SETTINGS and asked[name] != found.get(name)
    ]


def main() -> None:
    commands = os.fsdecode(sys.stdin.buffer.read()).split("\0\0")[:-1]
    found = [line for file, *words in (each.split("\0") for each in commands) for line in differences(file, words)]
    sys.exit("\n".join(found) or 0)


if __name__ == "__main__":
    main()
