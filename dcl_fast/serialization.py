"""Conversion of settings and log records to JSON."""

import json
import os
from typing import Any


def _convert_object(value: Any) -> Any:
    if hasattr(value, "tolist"):  # a tensor, or a NumPy array or number
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"a {type(value).__name__} cannot be stored; use numbers, text and lists")


def _describe_object(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def to_json_values(value: Any) -> Any:
    """Return `value` as dicts, lists, strings and numbers. Other objects raise TypeError."""
    return json.loads(json.dumps(value, default=_convert_object))


def describe_values(value: Any) -> Any:
    """Like `to_json_values`, but any other object becomes the name of its class."""
    return json.loads(json.dumps(value, default=_describe_object, skipkeys=True))


def to_json(value: Any, indent: int | None = None) -> str:
    """Return strict JSON and a newline, with null for NaN and Inf."""
    values = json.loads(json.dumps(value, default=_convert_object), parse_constant=lambda _: None)
    return json.dumps(values, indent=indent, ensure_ascii=False) + "\n"
