"""Fails if the Rust source files of a crate depend on each other in a cycle.

Cargo rejects cycles among crates; this applies the same rule to files. A file depends on the file
that defines each item which it names by a module path. Re-exports are followed to the definition,
and a `mod` declaration or a re-export is not a dependency by itself. Test code is ignored.
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CRATE_PATTERNS = ["*/src", "client/python/src", "crates/*/src", "tests/*/src"]

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|\bb?r(\#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL
)
TEST_MODULE = re.compile(r"^#\[cfg\(test\)\]\n(?:pub\S* )?mod \w+(?:;| \{.*?^\})", re.DOTALL | re.M)
MODULE_DECLARATION = re.compile(r"\bmod (\w+);")
USE_DECLARATION = re.compile(r"(\bpub(?:\([^)]*\))? )?\buse ([^;]+);")
QUALIFIED_PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")


@dataclass(eq=False)
class Module:
    file: Path
    parent: "Module | None"
    children: dict[str, "Module"] = field(default_factory=dict)
    # The path that each imported or re-exported name stands for.
    imports: dict[str, list[str]] = field(default_factory=dict)
    used_paths: list[list[str]] = field(default_factory=list)


def expand_use_tree(tree: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each name that a `use` tree binds, with its full path."""
    prefixes: list[list[str]] = [[]]
    for text, delimiter in re.findall(r"([^{},]*)([{},]|$)", tree):
        path_text, _, alias = text.strip().partition(" as ")
        segments = [segment for segment in path_text.split("::") if segment]
        path = prefixes[-1] + segments
        if delimiter == "{":
            prefixes.append(path)
            continue
        if segments:
            path = path[:-1] if path[-1] == "self" else path
            yield alias or path[-1], path
        if delimiter == "}":
            prefixes.pop()


def load_module(file: Path, parent: Module | None) -> Module:
    module = Module(file, parent)
    source = TEST_MODULE.sub("", COMMENT_OR_LITERAL.sub("", file.read_text()))
    for visibility, tree in USE_DECLARATION.findall(source):
        for name, path in expand_use_tree(tree):
            module.imports[name] = path
            if not visibility:
                module.used_paths.append(path)
    body = USE_DECLARATION.sub("", source)
    module.used_paths += [path.split("::") for path in QUALIFIED_PATH.findall(body)]
    module.used_paths += [[name] for name in set(re.findall(r"\w+", body)) & module.imports.keys()]
    directory = file.parent if file.stem in ("lib", "main", "mod") else file.with_suffix("")
    for name in MODULE_DECLARATION.findall(source):
        child_file = directory / f"{name}.rs"
        child_file = child_file if child_file.exists() else directory / name / "mod.rs"
        module.children[name] = load_module(child_file, module)
    return module


def resolve_path(module: Module, path: list[str], is_local: bool = False) -> Module | None:
    """Returns the module that defines the item at `path`, or None for a module or another crate."""
    if not path:
        return None
    first, *rest = path
    if first == "crate":
        while module.parent:
            module = module.parent
        return resolve_path(module, rest, is_local=True)
    if first == "self":
        return resolve_path(module, rest, is_local=True)
    if first == "super" and module.parent:
        return resolve_path(module.parent, rest, is_local=True)
    if first in module.children:
        return resolve_path(module.children[first], rest, is_local=True)
    if first in module.imports and module.imports[first][0] != first:
        return resolve_path(module, module.imports[first] + rest)
    return module if is_local else None


def walk_modules(module: Module) -> Iterator[Module]:
    yield module
    for child in module.children.values():
        yield from walk_modules(child)


def find_cycle(crate_root: Path) -> list[Module]:
    """Returns one cycle in which each module uses the next, or an empty list."""
    sorter: TopologicalSorter[Module] = TopologicalSorter()
    for module in walk_modules(load_module(crate_root, None)):
        for path in module.used_paths:
            dependency = resolve_path(module, path)
            if dependency and dependency is not module:
                sorter.add(dependency, module)
    try:
        sorter.prepare()
    except CycleError as error:
        return list(error.args[1])
    return []


def main() -> int:
    source_directories = [Path(argument).resolve() for argument in sys.argv[1:]] or [
        directory for pattern in CRATE_PATTERNS for directory in sorted(ROOT.glob(pattern))
    ]
    cycle_count = 0
    for directory in source_directories:
        for crate_root in (directory / "lib.rs", directory / "main.rs"):
            if crate_root.exists() and (cycle := find_cycle(crate_root)):
                files = (str(module.file.relative_to(directory)) for module in cycle)
                print(f"dependency cycle in {directory}: {' -> '.join(files)}")
                cycle_count += 1
    return 1 if cycle_count else 0


if __name__ == "__main__":
    sys.exit(main())
