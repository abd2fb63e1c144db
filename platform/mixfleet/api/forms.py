"""Requests that carry a file, as multipart forms."""

from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import create_form_parser
from urllib3 import encode_multipart_formdata

from mixfleet.api.dialects import Json
from mixfleet.errors import invalid

_MOST_PARTS = 256


def read_form(raw: bytes, content_type: bytes) -> Json:
    """A file becomes a pair of its name and content, and a repeated field a list."""
    parts: list[tuple[bytes, Any]] = []

    def add(name: bytes | None, value: Any) -> None:
        if len(parts) >= _MOST_PARTS:
            raise invalid(f"The form has more than {_MOST_PARTS} parts.")
        parts.append((name or b"", value))

    def on_field(field: Any) -> None:
        add(field.field_name, (field.value or b"").decode(errors="replace"))

    def on_file(file: Any) -> None:
        add(file.field_name, (file.file_name.decode(errors="replace"), file.file_object.getvalue()))

    if not content_type.lower().startswith(b"multipart/form-data"):
        raise invalid("Send this request as multipart/form-data, with `file` and `model`.")
    try:
        # Kept in memory, so that nobody's speech is left in a temporary file.
        parser = create_form_parser(
            {"Content-Type": content_type}, on_field, on_file, {"MAX_MEMORY_FILE_SIZE": len(raw)}
        )
        parser.write(raw)
        parser.finalize()
    except (FormParserError, ValueError) as error:
        raise invalid(f"The form cannot be read: {error}.") from None
    form: dict[str, list[Any]] = {}
    for name, value in parts:
        form.setdefault(name.decode(errors="replace"), []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in form.items()}


def write_form(form: Json) -> tuple[bytes, bytes]:
    """The body and its content type."""
    fields: list[tuple[str, Any]] = []
    for name, values in form.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, bytes):
                fields.append((name, ("audio", value)))
            elif value is not None:
                fields.append((name, value if isinstance(value, tuple) else str(value)))
    body, content_type = encode_multipart_formdata(fields)
    return body, content_type.encode()
