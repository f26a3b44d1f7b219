"""Optional packages. A missing one gives the command that installs it."""

from importlib.util import find_spec


def require(extra: str, *packages: str) -> None:
    """`extra` is the name under which pyproject.toml lists the packages."""
    if missing := [package for package in packages if find_spec(package) is None]:
        raise ModuleNotFoundError(
            f"This needs {', '.join(missing)}. Install with: pip install {' '.join(missing)} "
            f'(or, in a checkout of decodekit: pip install ".[{extra}]").',
            name=missing[0],
        )
