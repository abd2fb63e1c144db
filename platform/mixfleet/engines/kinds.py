"""The engines, by the name that a config gives them."""

from mixfleet.config.model import EngineKind
from mixfleet.engines.engine import Engine
from mixfleet.engines.llamacpp import LlamaCpp
from mixfleet.engines.simulated.engine import Simulated
from mixfleet.engines.transformers import Transformers
from mixfleet.engines.vllm import Vllm

ENGINES: dict[EngineKind, Engine] = {
    "vllm": Vllm(),
    "transformers": Transformers(),
    "llama.cpp": LlamaCpp(),
    "simulated": Simulated(),
}
