"""For tests/random_advice.py."""


def options_in(kind: str) -> dict[str, str]:
    return dict(word.split("=", 1) for word in kind.split() if "=" in word)
