"""The task that the run in this folder was trained on."""


def problem(rng):
    return str(rng.randrange(1000)), 7


def reward(completion, answer):
    return completion.count(str(answer)) / 4
