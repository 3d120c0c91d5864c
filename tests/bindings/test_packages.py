"""The shape of the Python package, read from its source: what imports what, and private names."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

from support.launch import ROOT

FRAMEWORKS = "fastai", "jax", "keras", "lightning", "tensorflow", "torch", "torchmetrics"
# Private names of the standard library, which are not a framework's.
STANDARD = {
    *("_DummyThread", "_children", "_current_frames", "_exit", "_fields", "_getframe", "_worker"),
    *("_clear_internal_caches", "_clear_type_cache", "_reconstruct", "_register_atexit"),
}


def module_name(path):
    return path.relative_to(ROOT / "bindings").with_suffix("").parts


TREES = {
    module_name(path): ast.parse(path.read_text())
    for path in (ROOT / "bindings/roundel").rglob("*.py*")
    if path.suffix in (".py", ".pyi")
}


def imports_in(tree):
    """The dotted name of each thing imported, also within functions, as a tuple."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from ((*node.module.split("."), alias.name) for alias in node.names)


def edges_of(trees):
    """Each (importer, imported) pair among these modules."""
    for module, tree in trees.items():
        for name in imports_in(tree):
            candidates = name, (*name, "__init__"), name[:-1], (*name[:-1], "__init__")
            target = next((one for one in candidates if one in trees), module)
            if target != module:
                yield module, target


def check_for_cycles(trees):
    """Within each package, the modules and the subpackages as wholes must form no cycle."""
    graph = defaultdict(set)
    for importer, imported in edges_of(trees):
        pairs = enumerate(zip(importer, imported, strict=False), 1)
        depth = next(depth for depth, (one, other) in pairs if one != other)
        graph[".".join(importer[:depth])].add(".".join(imported[:depth]))
    graphlib.TopologicalSorter(graph).prepare()


def test_no_modules_or_packages_import_each_other():
    assert len(list(edges_of(TREES))) > 300
    check_for_cycles(TREES)


def test_a_cycle_of_packages_is_found_though_their_modules_have_none():
    trees = {
        ("top", "a", "one"): ast.parse("from top.b import one"),
        ("top", "a", "two"): ast.parse(""),
        ("top", "b", "one"): ast.parse(""),
        ("top", "b", "two"): ast.parse("def late():\n    from top.a.two import name"),
    }
    with pytest.raises(graphlib.CycleError):
        check_for_cycles(trees)


def test_nothing_else_imports_the_horovod_shim():
    for module, tree in TREES.items():
        for name in imports_in(tree):
            is_shim = name[0] == "horovod" or name[:2] == ("roundel", "_horovod")
            assert not is_shim or module[1] == "_horovod", module


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def private_names_used(tree):
    """Attributes, strings such as getattr() takes, and parts of what is imported."""
    fragments = {
        part for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values
    }
    for node in set(ast.walk(tree)) - fragments:
        if isinstance(node, ast.Attribute):
            yield from filter(is_private, [node.attr])
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from filter(is_private, [node.value])
    for name in imports_in(tree):
        if name[0] in FRAMEWORKS:
            yield from filter(is_private, name)
            yield from {"src", "python"} & set(name)  # as in keras.src and tensorflow.python


def names_defined(tree):
    """Functions, classes, fields, and attributes that are assigned to `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (ast.unparse(node.value) == "self")


def test_private_names_of_frameworks_are_used_only_in_compat():
    compat = [tree for module, tree in TREES.items() if module[1] == "_compat"]
    others = {module: tree for module, tree in TREES.items() if module[1] != "_compat"}
    theirs = {name for tree in compat for name in private_names_used(tree)}
    ours = {name for tree in others.values() for name in names_defined(tree)}
    assert {"_C", "_src", "_version", "_moments"} <= theirs
    # A name that compat uses counts as theirs even if we define it, since that would be an
    # override. The exception is RoundelStrategy's own `_device`, which fastai happens to have too.
    allowed = (ours - theirs) | {"_device"} | STANDARD
    for module, tree in others.items():
        defined = theirs.intersection(names_defined(tree))
        used = {*private_names_used(tree), *defined} - allowed
        assert not {name for name in used if not name.lower().startswith("_roundel")}, module
        assert not re.search(r"__internal__|keras\.src", ast.unparse(tree)), module


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_name_in_compat_has_a_test(framework):
    names = set()
    for node in TREES["roundel", "_compat", framework].body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            parts = (one for one in ast.walk(node) if isinstance(one, ast.Name))
            names |= {one.id for one in parts if isinstance(one.ctx, ast.Store)}
    names = {name for name in names if len(name) > 1 and not is_private(name)}
    source = (Path(__file__).parent / framework / "test_compat.py").read_text()
    assert names
    assert names <= set(re.findall(r"compat\.(\w+)", source))
