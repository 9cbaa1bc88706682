"""The three commands. Torch is imported only once there is work for it."""

import argparse
import ctypes
import gc
import json
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lsm import presets
from lsm.errors import InputError, Interrupted, TrainingError
from lsm.messages import printing
from lsm.own_classes import require_trust

if TYPE_CHECKING:
    from lsm.fitted import Fitted

FIT_HELP = """\
usage: python -m lsm.fit --config PRESET_OR_FILE [options]
       python -m lsm.fit --resume RUN_DIR [--trainer.NAME VALUE]

Presets:
{presets}

Options:
  --config PRESET_OR_FILE  what to fit; repeat it to stack files on a preset
  --run_dir DIR            the run folder; the same command continues the run in it
  --resume RUN_DIR         continue a run with its saved config
  --ckpt_path FILE         continue from this checkpoint, or from a W&B artifact
  --trust CLASS_PATH       let a stored run import this class of your own
  --seed_everything N      the seed of the model (default 0)
  --dry_run                describe the data and stop
  --print_config           print every option and stop
  --data.NAME, --model.NAME, --trainer.NAME, --wandb.NAME VALUE

For a preset's options: python -m lsm.fit --config PRESET --help"""


def main(command: Callable[[list[str]], None]) -> None:
    """Run a command, turning the failures that a user can act on into a message and a status."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    _keep_freed_memory()
    # Idle threads spin for milliseconds by default. Beside other busy programs, that slows small steps a hundredfold.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # Importing torch makes a million lasting objects, which the collector would walk again and again.
    gc.set_threshold(100_000)
    try:
        with printing():
            command(sys.argv[1:])
    except (InputError, TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        sys.exit(128 + interruption.signal_number)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        # Nor need it walk them at exit.
        gc.freeze()


def _keep_freed_memory() -> None:
    """glibc hands large blocks back at once, so each step would fault its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 * 2**20)
        mallopt(trim_threshold, 512 * 2**20)


def fit(arguments: list[str]) -> None:
    early = argparse.ArgumentParser("python -m lsm.fit", add_help=False, allow_abbrev=False)
    early.add_argument("--resume")
    early.add_argument("--trust", action="append", default=[])
    chosen, arguments = early.parse_known_args(arguments)
    early.add_argument("--config", "-c", action="append", default=[])
    early.add_argument("--ckpt_path")
    early.add_argument("--run_dir")
    given = early.parse_known_args(arguments)[0]
    if not (chosen.resume or given.config or given.ckpt_path):
        if arguments and not {"-h", "--help"} & set(arguments):
            raise InputError("Give --config PRESET or --resume RUN_DIR. --help lists the presets.")
        print(FIT_HELP.format(presets=_describe_presets()))
        return
    for config in given.config:
        presets.find_config(config)
    if chosen.resume:
        saved = Path(chosen.resume) / "config.yaml"
        if not saved.is_file():
            raise InputError(f"{chosen.resume} is not a run folder: it has no config.yaml. Check the path.")
        if given.run_dir:
            raise InputError("--resume continues a run in its own folder. For another, use --ckpt_path.")
        require_trust(presets.read_config(saved), chosen.trust, saved)
        arguments = ["--config", str(saved), "--run_dir", chosen.resume, *arguments]

    from lsm.parser import Request
    from lsm.run import Run
    from lsm.training.checkpoints import read_checkpoint
    from lsm.training.tracking import local_checkpoint
    from lsm.training.trainer import quiet_lightning

    request = Request(arguments)
    if not (chosen.resume or given.config):
        request.base = read_checkpoint(local_checkpoint(given.ckpt_path))["config"]
        require_trust(request.base, chosen.trust, given.ckpt_path)
    with quiet_lightning():
        Run(request).fit()


def evaluate(arguments: list[str]) -> None:
    description = "Print the figures on a run's test rows, or on all rows of the data given."
    fitted, data, _ = _open_run("evaluate", description, arguments)
    print(json.dumps(fitted.evaluate(**data), indent=2))


def predict(arguments: list[str]) -> None:
    description = "Write a run's result files for the data given."
    fitted, data, request = _open_run("predict", description, arguments)
    output = Path(request.pop("output"))
    if (output.parent / "checkpoints").is_dir() and output.name == "results":
        raise InputError(f"{output} holds a run's own results. Choose another --output.")
    loaded = fitted.read(**data)
    print(*loaded.notes, sep="\n", end="\n" * bool(loaded.notes))
    paths = fitted.write(output, loaded, **request)
    names = dict.fromkeys(path.relative_to(output).parts[0] for path in paths)
    print(f"Wrote {', '.join(names)} in {output}")


def _open_run(command: str, description: str, arguments: list[str]) -> tuple["Fitted", dict[str, Any], dict[str, Any]]:
    """Return the model, the `--data.*` options that were given, and the command's own options."""
    usage = f"python -m lsm.{command} RUN_DIR{' --output DIR' * (command == 'predict')} [--data.NAME VALUE]"
    if not arguments or arguments[0] in ("-h", "--help"):
        print(f"usage: {usage}\n\n{description}\nFor a run's options: python -m lsm.{command} RUN_DIR --help")
        sys.exit(0 if arguments else 2)
    if arguments[0].startswith("-"):
        raise InputError(f"The run folder or checkpoint comes first: {usage}")

    import torch

    from lsm.fitted import load_fitted
    from lsm.parser import StrictParser, describe_options_if_asked, flag_names, flag_values

    fitted = load_fitted(arguments[0], trust=[value for _, value in flag_values(arguments, "--trust")])
    flags = set(flag_names(arguments))
    of_run, for_files = fitted.data_classes()
    names_files = any(f"data.{name}" in flags for name in for_files.inputs) or flags == {"help"}
    describe_options_if_asked(arguments)
    parser = StrictParser(description=description, usage=usage)
    parser.add_class_arguments(for_files if names_files else of_run, "data")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto", help="Where to compute.")
    parser.add_argument("--trust", help="A class of your own that the run may import. Repeat it for several.")
    if command == "predict":
        parser.add_argument("--output", type=str, required=True, help="The folder to write to.")
        parser.add_method_arguments(type(fitted), "results", skip={"data"})
    request = parser.parse_strictly(arguments[1:]).as_dict()
    data = {name: value for name, value in request.pop("data").items() if f"data.{name}" in flags}
    device, _ = request.pop("device"), request.pop("trust")
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device is cuda, but torch finds no GPU. Use --device cpu.")
    if device != "cpu" and torch.cuda.is_available():
        fitted.task.cuda()
    return fitted, data, request


def _describe_presets() -> str:
    """List each preset with the comment on its first line."""
    lines = {name: path.read_text(encoding="utf-8").split("\n")[0] for name, path in presets.presets().items()}
    return "\n".join(f"  {name:<24} {line.removeprefix('# ')}" for name, line in lines.items())
