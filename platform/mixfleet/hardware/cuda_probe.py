"""Try CUDA on the one visible card, and print what happened as JSON.

This runs as a script under the engine's own Python, so it imports nothing of mixfleet. It is a
process of its own because a faulty card or library can hang or crash whoever calls it.
"""

import ctypes
import json
import sys


def _driver() -> dict[str, object]:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return {"missing": str(error)}
    device, context = ctypes.c_int(), ctypes.c_void_p()
    code = (
        cuda.cuInit(0)
        or cuda.cuDeviceGet(ctypes.byref(device), 0)
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    )
    return {"error": code}


def _torch() -> dict[str, object]:
    try:
        torch = __import__("torch")
        return {
            "cuda": torch.version.cuda,
            "architectures": torch.cuda.get_arch_list(),
            "torch": torch.__version__,
        }
    except Exception:
        return {}


if __name__ == "__main__":
    print(json.dumps(_driver() | (_torch() if "torch" in sys.argv else {})))
