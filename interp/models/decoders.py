"""Which types of decoder run on the prefix tree."""

from pathlib import Path

_IN_VISION_MODELS = {"qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"}
"""These exist only inside their vision models, with which they are tested."""
TREE_DECODERS = _IN_VISION_MODELS | {
    *Path(__file__).with_name("tree_decoders.txt").read_text().split()
}
"""Those that equal their own forward pass there. `python -m tests.conformance` writes the file."""
DELTA_NETS = ("qwen3_5_text", "qwen3_5_moe_text")
"""Those whose recurrence can branch too."""
WINDOW_IN_MASK = ("phimoe", "qwen2_moe")
"""Those whose sliding window is only in a mask, which the tree does not make."""
