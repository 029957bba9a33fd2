"""Calls to the user's own functions and classes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from salcheck.errors import SalcheckError, describe, user_code
from salcheck.importing import import_object


def call_factory(reference: str, arguments: Mapping[str, Any], base: Path) -> Any:
    """What `file.py:name` or `package.module:name` returns for these keyword arguments."""
    factory = import_object(reference.replace("\\", "/"), base)
    if not callable(factory):
        raise SalcheckError(
            f"{reference} is a {type(factory).__name__}; name a function or a class."
        )
    with user_code(f"calling {reference} failed"):
        try:
            return factory(**arguments)
        except TypeError as error:
            if "argument" not in str(error):
                raise
            raise SalcheckError(
                f"{describe(error)}. Keyword arguments go in `arguments = {{ name = value }}`."
            ) from error
