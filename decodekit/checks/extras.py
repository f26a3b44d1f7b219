"""Optional packages. A missing one gives the command that installs it."""

from importlib.util import find_spec

# As in pyproject.toml. A command names these and never decodekit itself, which is not on PyPI:
# pip would find nothing there, or somebody else's package.
EXTRAS = {
    "accelerate": ["accelerate"],
    "constraints": ["llguidance"],
    "ctranslate2": ["ctranslate2"],
    "gguf": ["accelerate", "gguf"],
    "onnx": ["filelock", "onnx", "onnxruntime", "onnxscript"],
    "peft": ["peft"],
    "server": ["httpx2"],
}


def require(extra: str) -> None:
    if missing := [package for package in EXTRAS[extra] if find_spec(package) is None]:
        raise ModuleNotFoundError(
            f"This needs {', '.join(missing)}. Install with: pip install {' '.join(missing)}",
            name=missing[0],
        )
