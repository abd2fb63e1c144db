"""Hashes of what shapes a model's answers, beside its weights."""

import hashlib
import json
from pathlib import Path

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "merges.txt", "vocab.txt")


def fingerprints(folder: Path) -> dict[str, str | None]:
    """None for what is not in a file of its own, as with GGUF."""

    def read(name: str) -> bytes:
        return (folder / name).read_bytes() if (folder / name).is_file() else b""

    template = read("chat_template.jinja") or read("chat_template.json")
    if not template and (config := read("tokenizer_config.json")):
        template = str(json.loads(config).get("chat_template") or "").encode()
    contents = {"tokenizer": next(filter(None, map(read, _TOKENIZER_FILES)), b""), "template": template}
    return {name: hashlib.sha256(data).hexdigest()[:16] if data else None for name, data in contents.items()}
