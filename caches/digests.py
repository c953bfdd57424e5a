"""Content hashes, which name everything in the store."""

import json

import numpy as np
import torch
import xxhash

_JSON = json.JSONEncoder(sort_keys=True)


def digest(*parts: object) -> str:
    """128 bits of XXH3 over tensors, arrays, bytes and JSON values, as hexadecimal."""
    state = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(f"{part.dtype.str}{list(part.shape)}".encode())
            state.update(np.ascontiguousarray(part).data)
        elif isinstance(part, torch.Tensor):
            state.update(f"{str(part.dtype).removeprefix('torch.')}{list(part.shape)}".encode())
            # NumPy has no bfloat16, so the bytes cross over as bytes.
            state.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            data = part if isinstance(part, bytes) else _JSON.encode(part).encode()
            state.update(f"{len(data)}:".encode())
            state.update(data)
    return state.hexdigest()
