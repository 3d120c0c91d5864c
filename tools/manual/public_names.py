"""A Griffe extension that finds the docstring of every name that the package exports.

Griffe reads the source and does not run it, so it sees `allreduce = _collectives.allreduce` as a
plain attribute. This replaces such attributes with the functions that they stand for.
"""

from typing import Any

import griffe

_LOGGER = griffe.get_logger("mkdocs.public_names")


class PublicNames(griffe.Extension):
    """It warns of a public name without a docstring, which fails a strict build."""

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        for module in _public_modules(pkg):
            for name in map(str, module.exports or ()):
                member = module[name]
                if isinstance(member, griffe.Attribute) and (function := _function_behind(member)):
                    module.set_member(name, function)
                if not module[name].has_docstring:
                    _LOGGER.warning("%s.%s has no docstring", module.path, name)
            module.docstring = None  # each page has an introduction of its own


def _public_modules(package: griffe.Module) -> list[griffe.Module]:
    found = [package]
    for name, member in package.members.items():
        if isinstance(member, griffe.Module) and not name.startswith("_"):
            found += _public_modules(member)
    return found


def _function_behind(attribute: griffe.Attribute) -> griffe.Function | None:
    """The function for a bound method, or for a wrapper of a call that roundel.numpy has too."""
    value = attribute.value
    instance = attribute.module.members.get(str(value).partition(".")[0])
    if isinstance(instance, griffe.Attribute) and isinstance(instance.value, griffe.ExprCall):
        original = attribute.modules_collection[instance.value.canonical_path][attribute.name]
        parameters = list(original.parameters)[1:]  # without self
    elif attribute.name in attribute.package["numpy"].members:
        original = attribute.package["numpy"][attribute.name]
        if not original.is_function:
            return None
        parameters = list(original.parameters)
    else:
        return None
    return griffe.Function(
        attribute.name,
        parameters=griffe.Parameters(*parameters),
        returns=original.returns,
        docstring=original.docstring,
    )
