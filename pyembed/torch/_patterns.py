"""Finds out which modules the patterns given to `convert` mean."""

from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch.nn import Module

from ._replace import kind_of, members_of

_NAMES_SHOWN = 8


class Tree:
    """Where each module is in a model. One that is used twice has two paths."""

    def __init__(self, model: Module) -> None:
        self._by_path = dict(model.named_modules(remove_duplicate=False))
        self.paths: dict[Module, list[str]] = defaultdict(list)
        for path, module in self._by_path.items():
            self.paths[module].append(path)
        self._names = {module: list(paths) for module, paths in self.paths.items()}
        self.tables = []
        for module, paths in self.paths.items():
            kind = kind_of(module)[0]
            if kind and kind.endswith("collection"):
                for name, table in members_of(module).items():
                    self._names[table] += [name, *(f"{path}.{name}" for path in paths), *paths]
                    self.tables.append(table)
            elif kind and kind != "interaction":
                self.tables.append(module)

    def ancestors(self, module: Module) -> list[Module]:
        found = []
        for path in self.paths[module]:
            while path:
                path = path.rpartition(".")[0]
                found.append(self._by_path[path])
        return found

    def is_named(self, module: Module, pattern: str) -> bool:
        """The dot in front lets "*.user" match at the top of a model too."""
        names = self._names[module]
        return any(fnmatchcase(form, pattern) for name in names for form in (name, "." + name))

    def first_match(self, module: Module, patterns: Iterable[str]) -> str | None:
        """A pattern for the module itself comes before one for a module around it."""
        for candidates in [module], self.ancestors(module):
            for pattern in patterns:
                if any(self.is_named(candidate, pattern) for candidate in candidates):
                    return pattern
        return None

    def check(self, patterns: Iterable[str], argument: str, among: Iterable[Module]) -> None:
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise TypeError(f"patterns in {argument} must be strings, not {pattern!r}")
            if all(self.first_match(module, [pattern]) is None for module in among):
                paths = list(dict.fromkeys(self.paths[table][0] for table in self.tables))
                shown = [*map(repr, paths[:_NAMES_SHOWN]), *["..."][: len(paths) > _NAMES_SHOWN]]
                raise ValueError(
                    f"the pattern {pattern!r} in {argument} matches nothing; the model's tables "
                    f"are {', '.join(shown) or 'none'}"
                )
