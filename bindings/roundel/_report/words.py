"""Formats numbers and text for the report."""


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{figure(seconds)} s"
    return f"{figure(seconds * 1000)} ms" if seconds >= 1e-5 else "0 ms"


def figure(number: float) -> str:
    """A number with three significant digits, or with all of those before the point."""
    return f"{number:,.0f}" if abs(number) >= 99.95 else f"{number:.3g}"


def size(count: float) -> str:
    for unit in "B", "KiB", "MiB":
        if count < 1024:
            return f"{figure(count)} {unit}"
        count /= 1024
    return f"{figure(count)} GiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """Escape the characters that a terminal would act on, or that a page cannot hold."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)
