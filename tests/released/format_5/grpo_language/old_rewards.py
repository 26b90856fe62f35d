"""The reward that the run in this folder was trained on."""


def variety(completions, **kwargs):
    return [len(set(completion[0]["content"])) for completion in completions]
