"""From presets, files and flags to one complete config, by LightningCLI."""

import dataclasses
import json
import re
from argparse import ArgumentError
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace, set_parsing_settings
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from lsm import options, presets
from lsm.errors import InputError, suggest
from lsm.training import trainer
from lsm.training.tracking import WandbOptions

GROUPS = ("data", "model", "trainer", "wandb")


class StrictParser(LightningArgumentParser):
    """Raises InputError, and suggests the right name for a misspelt option."""

    def error(self, message: str, ex: Exception | None = None) -> Any:
        text = " ".join(message.split())
        if found := re.match(r'Parser key "([^"]+)": .*?(?:Got value|Given value): (.*)', text):
            raise InputError(f"--{found[1]} cannot be {found[2]!r}. {self.expected(found[1])}") from ex
        raise InputError(text.replace("Parser key", "Option")) from ex

    def kind(self, name: str) -> Any:
        return getattr(self._option_string_actions.get(f"--{name}"), "_typehint", None)

    def expected(self, name: str) -> str:
        return f"Give {' or '.join(dict.fromkeys(options.in_words(self.kind(name))))}."

    def names(self) -> list[str]:
        return [flag[2:] for flag in self._option_string_actions if flag.startswith("--")]

    def check_names(self, given: Iterable[str], where: str = "") -> None:
        known = self.names()
        leaves = tuple(f"{name}." for name in known if name not in GROUPS)
        for name in given:
            if name not in known and not name.startswith(leaves):
                # The right name in the wrong group is the likeliest slip.
                same = [other for other in known if other.split(".")[-1] == name.split(".")[-1]]
                advice = f"Did you mean --{same[0]}?" if same else suggest(f"--{name}", (f"--{n}" for n in known))
                raise InputError(f"{where}There is no option --{name}. {advice}")

    def parse_strictly(self, arguments: list[str]) -> Namespace:
        self.check_names(flag_names(arguments))
        arguments = list(arguments)
        for name in flag_names(arguments):
            for index, value in flag_values(arguments, f"--{name}"):
                if options.takes_only_lists(self.kind(name)) and value != "null" and not value.startswith("["):
                    arguments[index] = f"{arguments[index].removesuffix(value)}[{value}]"
        try:
            return self.parse_args(arguments)
        except ArgumentError as error:
            return self.error(str(error), error)


@dataclasses.dataclass
class Request:
    """What to fit. Later layers win: `base`, then the files and flags in `arguments`, then `overrides`."""

    arguments: list[str]
    base: dict[str, Any] = dataclasses.field(default_factory=dict)
    overrides: dict[str, Any] = dataclasses.field(default_factory=dict)


class FitCLI(LightningCLI):
    """Parses only. The run creates its objects itself, as the data decides some of the model's options."""

    parser: StrictParser

    def __init__(self, request: Request) -> None:
        self.request = request
        self.files = [presets.find_config(value) for _, value in flag_values(request.arguments, "--config", "-c")]
        self.layers = [presets.read_config(path) for path in self.files]
        chosen = {key: value for layer in (request.base, *self.layers) for key, value in layer.items()}
        if "task" not in chosen:
            raise InputError(
                "No model was chosen. Give a preset first, as in --config clvm/gaussian; --help lists them."
            )
        self.task = str(chosen["task"])
        own = presets.own_dataset(self.task)
        for_files = presets.classes(self.task, own).data
        given = {
            *request.overrides,
            *flag_names(request.arguments),
            *(name for layer in self.layers for name in flatten(layer)),
        }
        # A user's files take the place of an example's data.
        names_files = any(f"data.{name}" in given for name in for_files.inputs)
        self.dataset = own if names_files else str(chosen.get("dataset") or own)
        self.classes = presets.classes(self.task, self.dataset)
        describe_options_if_asked(request.arguments)
        super().__init__(
            self.classes.task,
            self.classes.data,
            save_config_callback=None,
            trainer_defaults=trainer.DEFAULTS,
            seed_everything_default=0,
            parser_class=StrictParser,
            parser_kwargs={"prog": "python -m lsm.fit", "usage": "%(prog)s --config PRESET [options]"},
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: ArgumentParser) -> None:
        parser.add_argument("--task", choices=[self.task], default=self.task, help="Set by the preset.")
        parser.add_argument("--dataset", choices=[self.dataset], default=self.dataset, help="Likewise.")
        parser.add_argument("--run_dir", type=str | None, help="The run folder. By default a new one in runs/.")
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to go on from, or last or best.")
        parser.add_argument(
            "--checkpoint_seconds", type=float, default=60.0, help="The most work that a crash may lose."
        )
        parser.add_argument(
            "--dry_run", type=bool, nargs="?", const=True, default=False, help="Describe the data and stop."
        )
        parser.add_class_arguments(WandbOptions, "wandb")

    def parse_arguments(self, parser: Any, args: Any) -> None:
        arguments = list(self.request.arguments)
        for (index, value), path, layer in zip(
            flag_values(arguments, "--config", "-c"), self.files, self.layers, strict=True
        ):
            config = str(path)
            if layer.get("dataset", self.dataset) != self.dataset:
                known = {field.name for field in dataclasses.fields(self.classes.data)}
                data = {name: item for name, item in layer.get("data", {}).items() if name in known}
                layer = layer | {
                    "dataset": self.dataset,
                    "data": data,
                    "wandb": {**layer.get("wandb", {}), "log_samples": False},
                }
                config = json.dumps(layer)
            parser.check_names(flatten(layer), f"{path}: ")
            arguments[index] = arguments[index].removesuffix(value) + config
        parser.set_defaults(flatten(self.request.base))
        self.config = parser.parse_strictly(arguments)
        if overrides := self.request.overrides:
            parser.check_names(overrides)
            for name, value in overrides.items():
                if options.takes_only_lists(parser.kind(name)) and not isinstance(value, list | None):
                    overrides[name] = [value]
            self.config = parser.parse_object(overrides, self.config)

    def _set_seed(self) -> None:
        # The seed goes to the model, which draws nothing from the global generators.
        if self.config.seed_everything is True:
            raise InputError("Give --seed_everything a number, so that the run can be repeated and resumed.")
        self.config.seed_everything = int(self.config.seed_everything) % 2**32

    def instantiate_classes(self) -> None:
        pass

    def plain_config(self) -> dict[str, Any]:
        return yaml.safe_load(self.parser.dump(self.config, skip_none=False))

    def trainer_options(self) -> dict[str, Any]:
        only_trainer = Namespace(trainer=self.config.trainer)
        return self.parser.instantiate_classes(only_trainer, instantiate_groups=False).trainer.as_dict()


def describe_options_if_asked(arguments: list[str]) -> None:
    # Finding the options' docstrings means parsing the source of every base class.
    if {"-h", "--help"} & set(arguments):
        set_parsing_settings(docstring_parse_attribute_docstrings=True)


def flag_names(arguments: list[str]) -> list[str]:
    return [word[2:].split("=")[0] for word in arguments if word.startswith("--")]


def flag_values(arguments: list[str], *flags: str) -> list[tuple[int, str]]:
    """Return the index of the word that holds each value of `flags`, and that value."""
    found = []
    for index, word in enumerate(arguments):
        flag, equals, value = word.partition("=")
        if flag in flags and equals:
            found.append((index, value))
        elif flag in flags and index + 1 < len(arguments):
            found.append((index + 1, arguments[index + 1]))
    return found


def flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """Turn {'data': {'path': x}} into {'data.path': x}."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if key in GROUPS and isinstance(value, Mapping):
            flat |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            flat[str(key)] = value
    return flat


def plain(value: Any) -> Any:
    """Make a Python caller's value one that a config can hold."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else value
