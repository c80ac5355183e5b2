"""Networks from timm: those of its own list, of the Hugging Face Hub, and of a folder."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from dcl_fast.runs.extras import optional
from dcl_fast.vision.values import match

_SOURCES = "hf-hub:", "local-dir:"


def is_hub(name: str) -> bool:
    return name.replace("hf_hub:", "hf-hub:").startswith(_SOURCES) or (
        ":" not in name and ("/" in name or "." in name)
    )


def _timm() -> Any:
    return optional("timm", "a network from timm or the Hub")


def names() -> list[str]:
    """None if timm is not installed."""
    return list(_timm().list_models()) if find_spec("timm") else []


def canonical(name: str) -> str:
    """One of timm/NAME for timm's own list, which needs no download to be built, hf-hub:REPOSITORY
    and local-dir:FOLDER."""
    if name.startswith("local-dir:"):
        return f"local-dir:{Path(name.partition(':')[2]).expanduser().absolute()}"
    place = name.rpartition(":")[2]
    owner, _, own = place.rpartition("/")
    known = [*_timm().list_models(), *_timm().list_pretrained()]
    if owner in ("", "timm") and (own in known or ":" not in name):
        return f"timm/{own if own in known else match(own, known, 'timm model')}"
    return f"hf-hub:{place}"


class Described(NamedTuple):
    """What timm knows of a network and its weights."""

    architecture: str
    arguments: dict[str, Any]
    size: int
    is_fixed: bool  # it is built for one size
    mean: tuple[float, ...]
    std: tuple[float, ...]


@cache
def describe(name: str) -> Described:
    models, (source, _, place) = _timm().models, name.partition(":")
    if not place:
        architecture, arguments = name.removeprefix("timm/"), {}
        found = (models.get_pretrained_cfg(architecture) or models.PretrainedCfg()).to_dict()
    else:
        from timm.models._hub import load_model_config_from_hf, load_model_config_from_path

        read = load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path
        try:
            found, architecture, arguments = read(place)
        except KeyError:
            raise ValueError(
                f"{place} is not in timm's format: its config.json names no architecture"
            ) from None
        except Exception as error:
            raise OSError(f"could not get {place}: {_brief(error)}") from None
        found = models.PretrainedCfg().to_dict() | found
    size, fixed = max(found["input_size"][1:]), found["fixed_input_size"]
    return Described(
        architecture, arguments, size, fixed, tuple(found["mean"]), tuple(found["std"])
    )


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def architecture(name: str, channels: int, classes: int, size: int) -> dict[str, Any]:
    """`timm.create_model(name, **arguments)` builds it, with no download."""
    known = describe(name)
    arguments = known.arguments | {"in_chans": channels, "num_classes": classes}
    arguments |= {"img_size": size} if known.is_fixed else {}
    return {"library": "timm", "name": known.architecture, "arguments": arguments}


def build(stored: dict[str, Any]) -> nn.Module:
    """It may come from a file, so it can name only a listed network, and no weights to fetch."""
    timm, name, arguments = _timm(), stored["name"], stored["arguments"]
    if is_hub(name.partition(".")[0]) or ":" in name or not timm.is_model(name):
        raise ValueError(f"timm {timm.__version__} has no network '{name}'; upgrade it")
    if refused := [key for key in arguments if key.startswith(("pretrained", "checkpoint"))]:
        raise ValueError(f"'{refused[0]}' is no argument of a network's architecture")
    model: nn.Module = timm.create_model(name, **arguments)
    return model


def pretrained(name: str, arguments: dict[str, Any]) -> nn.Module:
    """timm fits the first layer to the channels, and makes a new head."""
    try:
        model: nn.Module = _timm().create_model(name.removeprefix("timm/"), True, **arguments)
    except Exception as error:
        raise OSError(
            f"could not get the weights of {name} ({_brief(error)}); --pretrained takes a weights "
            "file too"
        ) from None
    return model
