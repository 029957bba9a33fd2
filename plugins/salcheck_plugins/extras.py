from importlib.util import find_spec

from salcheck import SalcheckError


def require(module: str, package: str) -> None:
    """For a library that is an optional extra, which bears the name of its package."""
    if find_spec(module) is None:
        raise SalcheckError(f"this needs {package} (the extra `{package}`): pip install {package}")
