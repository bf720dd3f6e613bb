"""What a starter needs to know about its model. No weights are read or downloaded."""

import json
import re
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rl_core import InputError
from rl_core.agents.chat_format import ChatFormat
from rl_core.config import ModelConfig, model_folder
from rl_core.data import DataConfig
from rl_core.data.media import TextOnly
from rl_core.model import ModelSpec, local_folder, outline_model
from rl_core.registry import media_family
from rl_core.sizing.estimates import count_parameters
from rl_core.storage.remote import check_url, is_url
from rl_launch.config.references import escaped
from rl_launch.tools.init.sample_data import calculator_schema

HUB_SECONDS = 30


@dataclass(frozen=True)
class ChosenModel:
    path: str
    is_default: bool
    parameters: int | None = None
    """None if the Hub could not be reached."""
    splits_pictures: bool = False
    """Whether it is of SmolVLM's family, whose processor cuts a picture into many tiles by default."""
    thinks: bool = False
    """Whether its chat template has the switch `enable_thinking`."""
    calls_tools: bool | None = None
    """Whether its chat template shows tools. None if that was not asked, or the tokenizer is not at hand."""

    @property
    def is_large(self) -> bool:
        return (self.parameters or 0) >= 10**9

    @property
    def yaml_path(self) -> str:
        is_plain = re.fullmatch(r"[\w.-]*(/[\w.-]+)+", self.path)
        return self.path if is_plain else json.dumps(escaped(self.path), ensure_ascii=False)


def read_model(path: str, *, is_default: bool, needs_tools: bool, needs_pictures: bool) -> ChosenModel:
    """Raises `InputError` for a model that does not exist, or that cannot do the starter's task."""
    if is_url(path):
        check_url(path, "--model")
    elif folder := model_folder(path):
        path = str(folder.absolute())
    elif not _is_fetched(path, is_default):
        return ChosenModel(path, is_default, splits_pictures=is_default)
    spec = outline_model(ModelConfig(path=path), has_bfloat16=False)
    model_type = spec.hf_config().model_type
    if needs_pictures and media_family(model_type):  # some are text models unless they are told otherwise
        spec = outline_model(ModelConfig(path=path, media=True), has_bfloat16=False)
    if needs_pictures and "image" not in spec.media.kinds:
        raise InputError(f"--model: {path} does not read pictures, which this starter needs")
    thinks, calls_tools = _read_chat_template(spec, path, needs_tools)
    splits_pictures = model_type == "idefics3"
    return ChosenModel(path, is_default, count_parameters(spec), splits_pictures, thinks, calls_tools)


def _is_fetched(hub_id: str, is_default: bool) -> bool:
    """Fetch a Hub model's small files. False if the Hub cannot be reached, and they are not in its cache."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    fetched = Future[Path]()

    def fetch() -> None:
        try:
            fetched.set_result(local_folder(ModelConfig(path=hub_id), weights=False))
        except Exception as error:  # it is raised again in the waiting thread
            fetched.set_exception(error)

    # The Hub's client has no time limit, so behind a firewall that drops packets it waits for minutes.
    threading.Thread(target=fetch, daemon=True).start()
    try:
        fetched.result(HUB_SECONDS)
    except TimeoutError:
        return False
    except InputError as error:
        # A starter's own model exists, so a refusal to give it comes from a proxy.
        if is_default or isinstance(error.__cause__, LocalEntryNotFoundError):
            return False
        raise
    return True


def _read_chat_template(spec: ModelSpec, path: str, needs_tools: bool) -> tuple[bool, bool | None]:
    """`ChosenModel.thinks` and `ChosenModel.calls_tools`."""
    if not (spec.folder / "tokenizer_config.json").is_file():  # a config.json alone is enough for a plan
        return False, None
    tokenizer = spec.load_tokenizer()
    thinks = "enable_thinking" in str(tokenizer.chat_template)
    if not needs_tools:
        return thinks, None
    data = DataConfig(train="train.jsonl")
    with suppress(InputError):
        ChatFormat(data, tokenizer, TextOnly(), spec.stop_ids).check_tools([calculator_schema()])
        return thinks, True
    if "<|im_end|>" not in tokenizer.get_vocab():
        raise InputError(
            f"--model: the chat template of {path} shows no tools, and the starter's own template is for"
            " models that end a turn with <|im_end|>. Choose a model that was trained to call tools"
        )
    return False, False
