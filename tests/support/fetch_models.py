"""Download the small public models that the tests use, for running them offline."""

from mixfleet.checkpoints.checkpoint import read_checkpoint
from mixfleet.checkpoints.download import download

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBED = "sentence-transformers/all-MiniLM-L6-v2"
RERANK = "cross-encoder/ms-marco-MiniLM-L6-v2"
SPEECH = "openai/whisper-tiny"

if __name__ == "__main__":
    for source in (CHAT, EMBED, RERANK, SPEECH):
        download(read_checkpoint(source))
