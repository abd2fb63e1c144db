"""Turn YAML into validated values, with short messages for what is wrong."""

from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from mixfleet.errors import ConfigError, suggest

MAX_FILE_BYTES = 8 << 20
MAX_PROBLEMS_SHOWN = 3


class Section(BaseModel):
    """A mapping in a file that people write. A key left empty counts as left out."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if isinstance(data, cls):
            return data
        known = list(cls.model_fields)
        if not isinstance(data, dict):
            raise ValueError(f"expected a mapping with keys among {', '.join(known)}; found {data!r:.60}")
        for key in data:
            if key not in known:
                hint = suggest(str(key), known) or f" The keys here are: {', '.join(known)}."
                raise ValueError(f"unknown key `{key}`.{hint}")
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def parse(cls, data: Any, where: str) -> Self:
        try:
            return cls.model_validate({} if data is None else data)
        except ValidationError as error:
            problems = [_describe(problem) for problem in error.errors()[:MAX_PROBLEMS_SHOWN]]
            raise ConfigError(f"{where}: {' '.join(problems)}") from None


def _describe(problem: Any) -> str:
    path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"]).lstrip(".")
    if problem["type"] == "missing":
        return f"`{path}` is missing; add it."
    if problem["type"] == "value_error":
        text = str(problem["ctx"]["error"])
    else:
        text = f"{problem['msg'].replace('Input should', 'should')}, not {problem['input']!r:.60}"
    return (f"{path}: " if path else "") + text + ("" if text.endswith((".", "?")) else ".")


def load_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB. Is it the right file?")
        return yaml.load(data, yaml.CSafeLoader)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if b"\t" in data else ""
        raise ConfigError(f"{path}{line}: not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f"{path}: not valid YAML: {reason}. Save it as UTF-8 text.") from None
