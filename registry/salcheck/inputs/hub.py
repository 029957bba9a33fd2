"""timm and Hugging Face models, by name or from a folder. No code of theirs is ever run."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from salcheck.errors import SalcheckError, describe
from salcheck.inputs.paths import decoding, find
from salcheck.inputs.picture_pipeline import Preprocessing, with_channels

if TYPE_CHECKING:
    from PIL.Image import Image

_LOADER_SETTINGS = re.compile(r"trust_remote_code|weights_only|checkpoint_path|pretrained.*")
# These say which files to get, so each download needs them.
_ACCESS_KEYS = ("revision", "subfolder", "token", "cache_dir", "local_files_only")
_NO_HEAD = (
    "Its head would be random, so there would be nothing to explain. Choose a model with a trained "
    'head, give your fine-tuned checkpoint as `weights`, or set task = "embedding" to use no head.'
)
_AUTO_CLASSES = {
    "classification": "AutoModelForImageClassification",
    "detection": "AutoModelForObjectDetection",
    "segmentation": "AutoModelForSemanticSegmentation",
    "embedding": "AutoModel",
}
_AUTO_CLASSES_FOR_TEXT = {
    "classification": "AutoModelForSequenceClassification",
    "generation": "AutoModelForCausalLM",
    "embedding": "AutoModel",
}
_TASK_OF_HEAD = {"ObjectDetection": "detection", "SemanticSegmentation": "segmentation"}
_TASK_OF_PROBLEM = {"regression": "regression", "multi_label_classification": "multilabel"}


@dataclass(frozen=True)
class Preprocess:
    """A model's own way from a picture to its input."""

    transform: Preprocessing
    channels: int

    def __call__(self, picture: Image | Tensor) -> Tensor:
        if not isinstance(picture, Tensor):
            return self.transform(picture.convert("L" if self.channels == 1 else "RGB"))
        if not self._keeps_depth:
            raise SalcheckError(
                "the model's own preprocessing would cut it to 8 bits. Replace that by giving "
                "`mean` and `std`, with `resize` and `crop` if needed."
            )
        return self.transform(with_channels(picture, self.channels))

    @cached_property
    def _keeps_depth(self) -> bool:
        """Whether it tells apart two greys that are one at 8 bits."""
        greys = (torch.full((self.channels, 32, 32), level / 255) for level in (100.1, 100.3))
        try:
            return not torch.equal(*map(self.transform, greys))
        except TypeError, ValueError:
            return False


@dataclass
class LoadedModel:
    """A model, with what came with it. `normalize` is `preprocess` without resizing or cropping."""

    model: nn.Module
    preprocess: Preprocessing | None = None
    class_names: list[str] | None = None
    normalize: Preprocessing | None = None
    task: str | None = None
    tokenizer: Any = None


def load_from_hub(
    name: str, base: Path, arguments: Mapping[str, Any], pretrained: bool, task: str | None
) -> LoadedModel:
    """The model, with the head that `task` needs. Without `pretrained`, no weights."""
    if refused := [key for key in arguments if _LOADER_SETTINGS.fullmatch(key)]:
        raise SalcheckError(f"salcheck sets {refused[0]!r} itself. Take it out of `arguments`.")
    name, folder = _name_and_folder(name, base)
    if folder and not (folder / "config.json").is_file():
        raise SalcheckError(
            f"{folder} is not a folder with a config.json, as save_pretrained writes it. "
            "A checkpoint file goes in `weights`."
        )
    is_bare = folder is None and "/" not in name
    access = {key: arguments[key] for key in _ACCESS_KEYS if key in arguments}
    if "revision" in access and (folder or is_bare):
        remedy = "Take it out of `arguments`." if folder else f'Write hub = "timm/{name}".'
        raise SalcheckError(f"`revision` is for a repository, and {name!r} names none. {remedy}")
    try:
        if is_bare:
            return _from_timm(name, arguments, pretrained, task)
        file = folder / "config.json" if folder else _fetch(name, access)
        if "architecture" not in json.loads(file.read_bytes()):
            settings = {key: value for key, value in arguments.items() if key not in access}
            return _from_transformers(str(folder or name), settings, access, pretrained, task)
        source = f"local-dir:{folder}" if folder else f"hf-hub:{name}"
        source += f"@{access['revision']}" if "revision" in access else ""
        settings = {key: value for key, value in arguments.items() if key != "revision"}
        return _from_timm(source, settings, pretrained, task)
    except SalcheckError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error) or "weights_only" in str(error).lower():
            raise SalcheckError(
                f"{name!r} brings code of its own, which salcheck never runs. If you trust it, "
                "load it in a function of yours and name that as `factory`."
            ) from error
        cause = describe(error).partition("\n")[0]
        purpose = f"for task = {task!r}" if task else "as a model for pictures or text"
        raise SalcheckError(f"cannot load {name!r} {purpose}: {cause}") from error


def tokenizer_from_hub(name: str, base: Path) -> Any:
    name, folder = _name_and_folder(name, base)
    _require("transformers")
    with decoding(f"{name!r} as a tokenizer", "Check the name and the connection."):
        tokenizer = _tokenizer(str(folder or name), {})
    if tokenizer is None:
        raise SalcheckError(f"{name!r} holds no tokenizer.")
    return tokenizer


def _name_and_folder(name: str, base: Path) -> tuple[str, Path | None]:
    name = re.sub(r"^(hf[-_]hub:|https://huggingface\.co/)", "", name)
    is_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not (base / name).exists()
    return name, None if is_name else find(name, base)


def _tokenizer(source: str, access: Mapping[str, Any]) -> Any:
    """None if there are no files for one: transformers then makes one that knows no word."""
    from transformers import AutoTokenizer

    with _quiet_transformers():
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False, **access)
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


def _own_tokenizer(source: str, access: Mapping[str, Any]) -> Any:
    """None if the model brings none. Then [model] names one, or the inputs are ids."""
    try:
        return _tokenizer(source, access)
    except ValueError, OSError:
        return None
    except TypeError, AttributeError, ImportError:  # How transformers 4 meets missing files.
        if _file(source, access, "tokenizer_config.json"):
            raise
        return None


def _file(source: str, access: Mapping[str, Any], name: str) -> str | None:
    from transformers.utils import cached_file

    found: str | None = cached_file(
        source, name, _raise_exceptions_for_missing_entries=False, **access
    )
    return found


def _require(package: str) -> None:
    if find_spec(package) is None:
        raise SalcheckError(f"this needs {package} (the extra `hub`): pip install {package}")


def _fetch(name: str, access: Mapping[str, Any]) -> Path:
    _require("huggingface_hub")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json", **access))
    except Exception as error:
        raise SalcheckError(
            f"{name!r} is no folder here, and the Hugging Face hub did not deliver it "
            f"({type(error).__name__}). Check the name, any `revision` and the connection; for a "
            "private model, run `hf auth login`."
        ) from error


def _from_timm(
    source: str, arguments: Mapping[str, Any], pretrained: bool, task: str | None
) -> LoadedModel:
    _require("timm")
    import timm
    from torchvision.transforms import Normalize

    if pretrained and arguments.get("num_classes"):
        raise SalcheckError(f"`num_classes` replaces the model's head. {_NO_HEAD}")
    model = timm.create_model(source, pretrained=pretrained, **arguments)
    if not model.num_classes and task != "embedding":
        raise SalcheckError(
            "this model has no classification head. Choose a classifier, give your fine-tuned "
            "checkpoint as `weights`, with arguments = { num_classes = ... }, or set "
            'task = "embedding".'
        )
    overrides = {key: arguments[key] for key in ("img_size", "in_chans") if key in arguments}
    if isinstance(size := overrides.get("img_size"), list):
        overrides = {"input_size": (overrides.get("in_chans", 3), *size)}
    config = timm.data.resolve_data_config(overrides, model=model)
    channels = config["input_size"][0]
    loaded = LoadedModel(model, class_names=_timm_class_names(model))
    # With other channels than it was published with, its statistics no longer apply.
    if len(config["mean"]) == channels:
        loaded.preprocess = Preprocess(timm.data.create_transform(**config), channels)
        loaded.normalize = Preprocess(Normalize(config["mean"], config["std"]), channels)
    return loaded


def _timm_class_names(model: Any) -> list[str] | None:
    import timm

    names = model.pretrained_cfg.get("label_names")
    if isinstance(names, dict):
        # From index to name, in any order and maybe with gaps.
        if not all(str(index).isdigit() for index in names):
            raise SalcheckError('its `label_names` should be a list, or read {"0": "cat", ...}.')
        by_index = {int(index): name for index, name in names.items()}
        names = [by_index.get(index, f"LABEL_{index}") for index in range(model.num_classes)]
    if not names and (
        subset := timm.data.infer_imagenet_subset({"num_classes": model.num_classes})
    ):
        names = timm.data.ImageNetInfo(subset).label_descriptions(detailed=False)
    return list(names) if names and len(names) == model.num_classes else None


def _from_transformers(
    source: str,
    arguments: Mapping[str, Any],
    access: Mapping[str, Any],
    pretrained: bool,
    task: str | None,
) -> LoadedModel:
    _require("transformers")
    import transformers

    safely = {"trust_remote_code": False}
    with _quiet_transformers():
        config, unknown = transformers.AutoConfig.from_pretrained(
            source, return_unused_kwargs=True, **arguments, **access, **safely
        )
        if unknown := [key for key in arguments if key in unknown]:
            raise SalcheckError(
                f"its configuration has no {unknown[0]!r}. The number of classes is `num_labels`."
            )
        is_text = _is_for_text(config)
        auto_classes = _AUTO_CLASSES_FOR_TEXT if is_text else _AUTO_CLASSES
        head = task if task in auto_classes else _published_head(config)
        auto_class = getattr(transformers, auto_classes[head])
        if pretrained:
            model, report = auto_class.from_pretrained(
                source,
                config=config,
                dtype=torch.float32,
                weights_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **access,
                **safely,
            )
            fresh = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
            if head == "embedding" and fresh and all(key.startswith("pooler.") for key in fresh):
                model.pooler = None  # The backbone of a classifier was trained without one.
            elif fresh:
                raise SalcheckError(
                    f"it has no weights for {', '.join(sorted(fresh)[:4])}. {_NO_HEAD}"
                )
        else:
            model = auto_class.from_config(config, dtype=torch.float32, **safely)
        loaded = LoadedModel(model)
        if is_text:
            loaded.tokenizer = _own_tokenizer(source, access)
        elif _has_image_processor(source, access):
            processor = transformers.AutoImageProcessor.from_pretrained(source, **access, **safely)
            channels = getattr(config, "num_channels", 3)
            sizing = ("do_resize", "do_center_crop", "do_pad")
            unsized = {step: False for step in sizing if getattr(processor, step, None)}
            loaded.preprocess = Preprocess(partial(_pixel_values, processor, {}), channels)
            loaded.normalize = Preprocess(partial(_pixel_values, processor, unsized), channels)
    if head == "generation":
        loaded.task = head
    elif head != "embedding":
        names = [config.id2label.get(index, f"LABEL_{index}") for index in range(config.num_labels)]
        loaded.class_names = None if all(name.startswith("LABEL_") for name in names) else names
        loaded.task = (
            _TASK_OF_PROBLEM.get(config.problem_type) if head == "classification" else head
        )
    return loaded


def _is_for_text(config: Any) -> bool:
    from transformers.models.auto import modeling_auto as auto

    texts = auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    pictures = auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    return config.model_type in {*texts, *auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES} - {*pictures}


def _published_head(config: Any) -> str:
    """From the name of the saved class, such as DetrForObjectDetection."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    saved_as = (config.architectures or [""])[0]
    if saved_as in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        return "generation"
    return _TASK_OF_HEAD.get(saved_as.rpartition("For")[2], "classification")


def _has_image_processor(source: str, access: Mapping[str, Any]) -> bool:
    """Its settings have a file of their own, or are nested in those of a whole processor."""
    if _file(source, access, "preprocessor_config.json"):
        return True
    whole = _file(source, access, "processor_config.json")
    return whole is not None and "image_processor" in json.loads(Path(whole).read_bytes())


def under_current_names(state: dict[str, Tensor], model: Any) -> dict[str, Tensor] | None:
    """A whole state dict as transformers names it today, or None. Its files keep older names."""
    if len(state) < len(dict(model.named_parameters())):
        return None
    with _quiet_transformers():
        renamed, report = type(model).from_pretrained(
            None,
            config=model.config,
            state_dict=state,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    return None if any(report.values()) else dict(renamed.state_dict())


def _pixel_values(processor: Any, steps: dict[str, bool], picture: Image | Tensor) -> Tensor:
    layout = {"input_data_format": "channels_first"} if isinstance(picture, Tensor) else {}
    levels = picture * 255 if isinstance(picture, Tensor) else picture
    pixels: Tensor = processor(levels, return_tensors="pt", **layout, **steps)["pixel_values"][0]
    return pixels


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its loading report would repeat, as a warning, what is raised as an error here."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
