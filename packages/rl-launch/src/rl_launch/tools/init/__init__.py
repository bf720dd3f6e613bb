"""`rl-launch init`: writes a starter project whose settings suit the model and the devices."""

import os
import shlex
import tempfile
import textwrap
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import jinja2

from rl_core import InputError
from rl_core.config import LORA_LR_FACTOR
from rl_core.registry import media_family
from rl_launch.config import Config, load_config
from rl_launch.config.json_schema import installed_plugins, schema_text
from rl_launch.tools.init.fitting import Devices, Fit, find_devices, fit_to_memory
from rl_launch.tools.init.model import ChosenModel, read_model
from rl_launch.tools.init.sample_data import Files
from rl_launch.tools.init.starters import STARTERS, WARM_UP, WARM_UP_FILES, ConfigTemplate

_FILES = Path(__file__).with_name("files")
_SCHEMA = "config.schema.json"
_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_FILES),
    trim_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)


def write_project(
    folder: Path,
    starter_name: str = "math",
    model_path: str | None = None,
    *,
    device: str = "auto",
    workers: int | None = None,
    memory_gib: float | None = None,
) -> str:
    """Write all of the project's files, or none. Returns what to tell the user."""
    starter = STARTERS[starter_name]
    _refuse_taken(folder, [starter.config.name, _SCHEMA])  # before the slow part; the rest is checked later
    if starter_name == "vision":
        media_family("idefics3")  # names the package to install, if it is missing
    devices = find_devices(device, workers, memory_gib)
    model = read_model(
        model_path or starter.model,
        is_default=not model_path or model_path == starter.model,
        needs_tools=starter_name == "agent",
        needs_pictures=starter_name == "vision",
    )
    warms_up = starter_name == "agent" and not model.calls_tools
    configs = _Configs([WARM_UP, starter.config] if warms_up else [starter.config], model, devices)
    fit, memory_reasons = fit_to_memory(configs.load, devices) if model.parameters else (Fit(), [])
    reasons = [devices.reason, _about_model(model), *memory_reasons, *configs.reasons(fit)]

    contents = {name: text.encode() for name, text in configs.render(fit, reasons).items()}
    contents |= {name: (_FILES / own).read_bytes() for name, own in starter.copied.items()}
    contents |= starter.data() | {_SCHEMA: schema_text(installed_plugins()).encode()}
    contents = {name: content for name, content in contents.items() if warms_up or name not in WARM_UP_FILES}
    names = list(dict.fromkeys(name.partition("/")[0] for name in contents))
    _refuse_taken(folder, names)
    _write(folder, contents)

    lines = [f"Wrote {', '.join(names)} in {folder.absolute()}", "", "What was chosen, and why:"]
    lines += [
        textwrap.fill(reason, 100, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False)
        for reason in reasons
    ]
    paths = [shlex.quote(str(folder / own.name)) for own in configs.templates]
    commands = [f"  rl-launch {command} {path}" for path in paths for command in ("check", "train")]
    return "\n".join([*lines, "", "Next:", *commands])


@dataclass(frozen=True)
class _Configs:
    templates: Sequence[ConfigTemplate]
    """In the order in which they are trained."""
    model: ChosenModel
    devices: Devices

    def render(self, fit: Fit, reasons: Sequence[str] = ()) -> dict[str, str]:
        return {
            own.name: _templates.get_template(f"{own.template}.yaml.jinja").render(
                name=own.name,
                model=self.model,
                cluster=self.devices.cluster,
                fit=fit,
                lr=self._lr(own, fit),
                prompts_per_step=self._prompts_per_step(own),
                warms_up=WARM_UP in self.templates,
                reasons=reasons,
            )
            for own in self.templates
        }

    def load(self, fit: Fit) -> list[Config]:
        """Through files, so that what is planned is what `rl-launch train` will read."""
        with tempfile.TemporaryDirectory() as folder:
            for name, text in self.render(fit).items():
                Path(folder, name).write_text(text, encoding="utf-8")
            return [load_config(Path(folder, own.name)) for own in self.templates]

    def reasons(self, fit: Fit) -> Iterator[str]:
        main, model = self.templates[-1], self.model
        prompts, workers = self._prompts_per_step(main), self.devices.cluster.workers
        if self.devices.is_cpu:
            why = "which keeps it short on a CPU"
        elif workers == 1:
            why = "and each further device would add as many"
        elif prompts == main.prompts_per_step * workers:
            why = f"or {main.prompts_per_step} for each worker"
        else:
            why = "which is all that the data has"
        yield f"A step of {main.name} has {prompts} prompts, {why}."
        size = "large" if model.is_large else "small"
        yield f"The learning rate is for a {size} model{', and ten times as high for LoRA' * fit.lora}."
        if model.is_large:
            yield "The sample data may be too easy to teach a model of this size anything: put in your own."
        if model.calls_tools:
            yield "The model's chat template shows tools, so the model needs no warm-up."
        elif WARM_UP in self.templates and (model.is_default or model.calls_tools is False):
            yield "The model's chat template shows no tools, so a warm-up teaches it those of tools.jinja."
        elif WARM_UP in self.templates:
            yield (
                "The model's chat template could not be read, so a warm-up teaches it tools.jinja. That"
                " suits only a model which ends its turns with <|im_end|>."
            )

    def _lr(self, template: ConfigTemplate, fit: Fit) -> float:
        whole = template.large_model_lr if self.model.is_large else template.small_model_lr
        return whole * (LORA_LR_FACTOR if fit.lora else 1)

    def _prompts_per_step(self, template: ConfigTemplate) -> int:
        """Each accelerator adds to the batch. Workers on a CPU share its cores, and so share the batch."""
        usual, workers = template.prompts_per_step, self.devices.cluster.workers
        return max(usual, workers) if self.devices.is_cpu else min(usual * workers, template.training_rows)


def _about_model(model: ChosenModel) -> str:
    if model.parameters is None:
        return (
            "The model's size is unknown, since the Hub cannot be reached and the model is not in its cache."
            " So the settings are for a small model, and are NOT FITTED to the memory. Once the model can be"
            " read, check them with `rl-launch plan`."
        )
    count, unit = (
        (model.parameters / 10**9, "billion") if model.is_large else (model.parameters / 10**6, "million")
    )
    return f"The model has {count:.3g} {unit} parameters."


def _refuse_taken(folder: Path, names: Collection[str]) -> None:
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise InputError(
            f"{folder.absolute()} already has {', '.join(taken)}, so nothing was written."
            " Name another folder, as in: rl-launch init my-task"
        )


def _write(folder: Path, contents: Files) -> None:
    try:
        with ExitStack() as undo:
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in contents.items():
                if not (path := folder / name).parent.exists():
                    path.parent.mkdir()
                    undo.callback(path.parent.rmdir)
                with path.open("xb") as file:
                    undo.callback(path.unlink)
                    file.write(content)
            undo.pop_all()
    except OSError as error:
        cause = "it is not a folder" if folder.is_file() else error.strerror
        raise InputError(f"cannot write to {folder}: {cause}") from None
