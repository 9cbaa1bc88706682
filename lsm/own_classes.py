"""The user's own classes, named by `class_path`. A stored run may import one only if the user trusts it."""

import pkgutil
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from lsm.errors import InputError

# {"class_path": "module.Class", "init_args": {...}}
OwnClass = dict[str, Any]

# Trainer options for which Lightning also takes a bare import path, or a file that holds one.
IMPORTING_OPTIONS = ("accelerator", "strategy", "logger", "callbacks", "profiler", "plugins")
# Options whose text the parser may take for another config file, which could name anything.
FILE_OPTIONS = ("config", "model", "trainer", "encoder", "decoder", "object_kernel", "view_kernel")
BUILT_IN = ("auto", "cpu", "gpu", "cuda", "ddp", "simple", "advanced", "pytorch")
BUILT_IN_NETWORKS = ("mlp", "cnn", "rnn", "linear", "rbf", "matern", "periodic", "free")


def instantiate(spec: OwnClass, option: str, **sizes: Any) -> Any:
    """Create the module that `spec` names, with `sizes` before its own arguments."""
    from torch import nn

    # The parser drops 'init_args' from a flag such as --model.encoder.init_args.width.
    flags = {name: value for name, value in spec.items() if name not in ("class_path", "init_args")}
    if "class_path" not in spec:
        raise InputError(f"--model.{option} is {spec}. Give class_path, such as my_file.MyClass, and any init_args.")
    try:
        own = pkgutil.resolve_name(spec["class_path"])
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"--model.{option}: {spec['class_path']} cannot be imported: {error}. Put its file in this folder or on "
            "PYTHONPATH."
        ) from error
    if not (isinstance(own, type) and issubclass(own, nn.Module)):
        raise InputError(f"--model.{option}: {spec['class_path']} must be a subclass of torch.nn.Module.")
    try:
        return own(**sizes, **spec.get("init_args", {}) | flags)
    except TypeError as error:
        raise InputError(
            f"--model.{option}: {error}. The class must take {', '.join(sizes)}, and then its init_args."
        ) from error


def named_classes(config: Any) -> list[str]:
    """Return all that building a config, or a part of one, would import."""
    return list(dict.fromkeys(_names(config, False)))


def require_trust(config: Any, trusted: Collection[str], source: Any) -> None:
    trusted = [trusted] if isinstance(trusted, str) else trusted
    if untrusted := [name for name in named_classes(config) if name not in trusted]:
        raise InputError(
            f"{source} names the class {untrusted[0]}, and importing that runs its code. If you trust it, add "
            f"--trust {untrusted[0]}, or in Python trust=[{untrusted[0]!r}]."
        )


def _names(value: Any, importing: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            last = str(key).split(".")[-1].removesuffix("+")
            names_file = last in FILE_OPTIONS and isinstance(item, str | list)
            yield from _names(item, last == "class_path" or last in IMPORTING_OPTIONS or names_file)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _names(item, importing)
    elif importing and isinstance(value, str) and value not in (*BUILT_IN, *BUILT_IN_NETWORKS):
        yield value
