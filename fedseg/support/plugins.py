"""Load a user's algorithm or network from a reference: `module:name` or `file.py:name`."""

import ast
import functools
import hashlib
import importlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

from fedseg.errors import FedsegError

FLOWER_PREFIX = "flower:"
"""Precedes the name of a stock Flower Strategy, or the reference to a user's Strategy."""

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]


def is_plugin(name: str) -> bool:
    """Return whether `name` is a reference to a user's code, and not the name of a built-in algorithm or network."""
    return ":" in name.removeprefix(FLOWER_PREFIX)


def strip_plugin_directory(reference: str) -> str:
    """Return `reference` without its directory, which must not be sent to another machine."""
    return _get_prefix(reference) + PurePath(reference.removeprefix(FLOWER_PREFIX)).name


def resolve_plugin_path(reference: str, base_directory: Path) -> str:
    """Return `reference` with an absolute path if its module is in `base_directory` or the working directory."""
    _get_cached_digest.cache_clear()
    module, attribute = _split_reference(reference)
    file_name = module if module.endswith(".py") else f"{module.replace('.', '/')}.py"
    path = next(filter(Path.is_file, (base_directory / file_name, Path(file_name))), None)
    return f"{_get_prefix(reference)}{path.resolve()}:{attribute}" if path else reference


def load_plugin(reference: str) -> Any:
    """Import the module of `reference`, and return the attribute that it names."""
    module, attribute = _split_reference(reference)
    try:
        if module.endswith(".py"):
            return getattr(_import_file(module, _get_cached_digest(module)), attribute)
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise FedsegError(f"The plug-in {reference} cannot be loaded: {type(error).__name__}: {error}") from error


def get_class_reference(plugin_class: type) -> str:
    """Return the reference by which a worker process can load `plugin_class`."""
    module, name = plugin_class.__module__, plugin_class.__name__
    file = getattr(sys.modules[module], "__file__", None)
    if module == "__main__" or not file or plugin_class.__qualname__ != name:
        raise FedsegError(
            f"The class {name} is defined in a script, a notebook or a function, so workers cannot import it. Move it "
            f"to the top level of a separate file, and import it from there or set algorithm.name=FILE.py:{name}."
        )
    return f"{module if '.' in module else file}:{name}"


def list_source_files(reference: str) -> list[Path]:
    """Return the plug-in's file, then the files in its directory or package that it imports, transitively."""
    module, _ = _split_reference(reference)
    entry_file = module if module.endswith(".py") else getattr(importlib.import_module(module), "__file__", None)
    if not entry_file:
        return []
    files = [Path(entry_file)]
    # An installed library is pinned by its version, and may have hundreds of files.
    is_installed = any(part in ("site-packages", "dist-packages") for part in files[0].parts)
    root = files[0].parent if is_installed else _find_import_root(files[0])
    for file in files:
        for stem in _iter_imported_stems(file, roots=(file.parent, files[0].parent, root)):
            for path in (stem.with_suffix(".py"), stem / "__init__.py"):
                is_new = path.is_file() and path.is_relative_to(root) and path not in files
                # In a checkout, fedseg itself is under the plug-in's root.
                if is_new and not path.resolve().is_relative_to(_PACKAGE_DIRECTORY):
                    files.append(path)
    return files


def compute_source_digest(reference: str) -> str:
    """Return a hash of the contents of `list_source_files(reference)`."""
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in list_source_files(reference))).hexdigest()[:16]


def iter_imported_names(file: Path) -> Iterator[str]:
    """Yield every dotted name that `file` imports. Relative imports keep their leading dots."""
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = [node.module] if node.module else []
            names = [*package, *(".".join([*package, alias.name]) for alias in node.names)]
            yield from ("." * node.level + name for name in names)


def _get_prefix(reference: str) -> str:
    return FLOWER_PREFIX if reference.startswith(FLOWER_PREFIX) else ""


def _split_reference(reference: str) -> tuple[str, str]:
    module, _, attribute = reference.removeprefix(FLOWER_PREFIX).rpartition(":")
    return module, attribute


@functools.cache
def _get_cached_digest(path: str) -> str:
    """Return the source digest as of the last loading of an experiment, so that an edit cannot affect a live run."""
    return compute_source_digest(f"{path}:")


def _find_import_root(file: Path) -> Path:
    """Return the directory that contains the outermost package of `file`, or `file` itself if it has no package."""
    return next((directory for directory in file.parents if not (directory / "__init__.py").is_file()), file.parent)


def _iter_imported_stems(file: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """Yield the candidate paths, without suffix, of each module that `file` imports. Absolute imports use `roots`."""
    for name in iter_imported_names(file):
        parts = name.lstrip(".").split(".")
        level = len(name) - len(name.lstrip("."))
        for directory in file.parents[level - 1 : level] if level else roots:
            yield directory.joinpath(*parts)


@functools.cache
def _import_file(path: str, digest: str) -> ModuleType:
    """Execute `path` as a module. It is cached by `digest`, so a notebook gets the edited version of a plug-in."""
    file, *imported_files = list_source_files(f"{path}:")
    stale_paths = set(map(str, imported_files))
    for name, loaded_module in list(sys.modules.items()):
        if stale_paths and getattr(loaded_module, "__dict__", {}).get("__file__") in stale_paths:
            del sys.modules[name]
    root = _find_import_root(file)
    module = ModuleType(f"fedseg_plugin_{file.stem}_{digest}")
    module.__file__ = path
    module.__package__ = ".".join(file.parent.relative_to(root).parts)
    sys.modules[module.__name__] = module
    sys.path += [directory for directory in dict.fromkeys(map(str, (file.parent, root))) if directory not in sys.path]
    # Python's loader would reuse bytecode that was cached within the same second as the edit.
    exec(compile(file.read_bytes(), path, "exec"), module.__dict__)
    return module
