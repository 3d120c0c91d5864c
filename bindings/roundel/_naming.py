"""Names for the operations of optimizers and loaders, which must be the same on all ranks."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field


@dataclass(eq=False)
class Names:
    """The counters from which one session names its optimizers and loaders.

    Each session starts them from zero, so ranks match again whatever each did before. An optimizer
    that the program keeps across shutdown() goes on using those of the session that wrapped it.
    Its name cannot clash with a newer optimizer's, because names include the session's number.
    """

    session: int = 0  # init() sets it to the highest among the ranks, which no rank has used yet
    optimizers: Counter[str] = field(default_factory=Counter)  # how many have had each stem
    reductions: Counter[str] = field(default_factory=Counter)  # so far, by the optimizer's name
    loaders: int = 0

    def stem_of(self, ranks: list[int] | None, labels: list[str]) -> str:
        """The start of the name of an optimizer with these ranks and parameter names."""
        identity = (ranks, labels, self.session) if self.session else (ranks, labels)
        return f"DistributedOptimizer.{digest(identity)}"

    def next_optimizer(self, stem: str) -> str:
        """Return the next unused name with this stem.

        Call it at an optimizer's first use: a rank may wrap one that the others never see.
        """
        self.optimizers[stem] += 1
        return f"{stem}.{self.optimizers[stem]}"

    def next_loader(self) -> str:
        self.loaders += 1
        return (
            f"{self.loaders} (after init {self.session + 1})" if self.session else str(self.loaders)
        )


def bucket_name(name: str, index: int) -> str:
    return f"{name}.bucket{index}"


def name_in_grouped_call(name: str | None, index: int, count: int) -> str | None:
    """The name of one tensor's operation, in a grouped call that makes one for each tensor."""
    is_numbered = count > 1 and isinstance(name, str) and name
    return f"{name}_{index + 1}of{count}" if is_numbered else name


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
