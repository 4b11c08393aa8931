"""A model's config.json, found and read as the engines would. No code of the model's is run."""

import json
import os
import re
import reprlib
from glob import escape, glob
from pathlib import Path
from typing import Any

from dsv41_moe.adapter.files import parse_file
from dsv41_moe.adapter.notation import MAX_SIZE
from dsv41_moe.kernels.refusal import Refusal

_NAME = "config.json"
_REQUIRED = f"a model's folder, its {_NAME}, or its name on the Hugging Face hub"
_REMEDY = "correct it, or fetch it again"
_HUB_NAME = r"\w[\w.-]*/[\w.-]+(?<!\.json)"


def _from_hub(model: str) -> str:
    from huggingface_hub import errors, hf_hub_download

    try:
        return hf_hub_download(model, _NAME)
    except errors.GatedRepoError:
        found, remedy = "on the hub it is gated", "ask for access on its page, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        found = "the hub shows no model of that name"
        remedy = "correct the spelling, or set HF_TOKEN if it is private"
    except errors.LocalEntryNotFoundError as error:
        reason = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        found = f"it is not in the hub's cache, and the hub cannot be reached: {reason:.200}"
        remedy = f"check the network, HF_HUB_OFFLINE and HF_ENDPOINT, or name a copy of its {_NAME}"
    except errors.EntryNotFoundError:
        found, remedy = f"on the hub it has no {_NAME}", "name a model in transformers' layout"
    except Exception as error:  # the rest have no common base
        found = f"the hub's client failed with {error!r:.300}"
        remedy = f"check the name and the HF_* variables, or name a copy of its {_NAME}"
    raise Refusal(f"{model} is no path here, and {found}", _REQUIRED, remedy)


def _in_folder(folder: str) -> Path:
    path = Path(folder, _NAME)
    if not os.path.lexists(path):
        for depth in ("snapshots/*", "*"):  # the first is the layout of the hub's cache
            if inner := glob(f"{escape(folder)}/{depth}/{_NAME}"):  # noqa: PTH207 (it never raises)
                remedy = f"name a folder that has one, such as {Path(min(inner)).parent}"
                raise Refusal(f"{folder} has no {_NAME}", _REQUIRED, remedy)
    return path


def _locate(model: str) -> Path:
    path = os.path.expanduser(model)
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises for a name that is too long)
        return _in_folder(path)
    if os.path.lexists(path) or os.path.isabs(path):  # noqa: PTH117
        return Path(path)
    if re.fullmatch(_HUB_NAME, model):
        return Path(_from_hub(model))
    found = f"{model!r:.200} is no path in {Path.cwd()}, and no name on the hub"
    raise Refusal(found, _REQUIRED, "correct the path, or write a name as in openai/gpt-oss-20b")


def _parse(data: bytes) -> tuple[dict[str, Any], str]:
    """With the encoding that it was read in. Of a repeated key the last counts, as in an engine."""
    if not isinstance(values := json.loads(data), dict):
        raise ValueError("it is not a JSON object")
    return values, json.detect_encoding(data)


class Config:
    """A multimodal model keeps its sizes under `text_config`."""

    def __init__(self, model: str) -> None:
        self.path = _locate(model)
        self._values, self._encoding = parse_file(
            self.path, _parse, _REQUIRED, "correct the path or the file"
        )
        outer = {key: self._values.get(key) for key in ("model_type", "quantization_config")}
        self._values |= self.section("text_config") | {key: v for key, v in outer.items() if v}

    def require_utf8(self) -> None:
        """transformers reads nothing else."""
        if self._encoding != "utf-8":
            saved = "with a byte-order mark" if self._encoding == "utf-8-sig" else "in UTF-16 or 32"
            raise Refusal(
                f"{self.path} is saved {saved}, which the engine cannot read",
                "UTF-8 with no byte-order mark",
                "save it so, or fetch it again",
            )

    def first(self, *keys: str) -> tuple[str, Any]:
        """The first key that has a value, and that value."""
        present = ((key, self._values[key]) for key in keys if self._values.get(key) is not None)
        return next(present, (" or ".join(keys), None))

    def refusal(self, key: str, value: object, required: str) -> Refusal:
        found = f"has no {key}" if value is None else f"gives {key} as {reprlib.repr(value)}"
        return Refusal(f"{self.path} {found}", required, _REMEDY)

    def section(self, *keys: str) -> dict[str, Any]:
        key, value = self.first(*keys)
        if not isinstance(value, dict | None):
            raise self.refusal(key, value, "an object")
        return value or {}

    def text(self, *keys: str, default: str | None = None) -> str:
        key, value = self.first(*keys)
        if value is None and default is not None:
            return default
        if not isinstance(value, str):
            raise self.refusal(key, value, "a name, in quotes")
        return value

    def size(self, *keys: str, default: int | None = None, most: int = MAX_SIZE) -> int:
        key, value = self.first(*keys)
        if default is not None and value in (None, 0):
            return default
        if type(value) is not int or not 1 <= value <= most:
            required = f"a whole number from 1 to {most}, with no quotes or decimal point"
            raise self.refusal(key, value, required)
        return value

    def require_number(self, key: str) -> None:
        """It may be left out."""
        value = self._values.get(key)
        if value is not None and not (type(value) in (int, float) and value >= 0):
            raise self.refusal(key, value, "a number that is not negative, with no quotes")
