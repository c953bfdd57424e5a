"""All that is known of a model's structure, from its configuration and from watching it run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from jaxtyping import Float
from torch import Tensor, nn

from interp.errors import InputError
from interp.layers import PATTERN, Layer, Layers, StackName, Tap, choose_layers, describe
from interp.models import encoders
from interp.models.calls import Calls, Watcher
from interp.models.decoders import DELTA_NETS, TREE_DECODERS, WINDOW_IN_MASK
from interp.models.families import VisionFamily, vision_family
from interp.models.sites import Site, find_site

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_NOT_THE_DECODER = ("vision", "visual", "image", "audio")


@dataclass(frozen=True)
class Stack:
    """Blocks that run one after another on a residual stream."""

    n_blocks: int
    width: int
    config: PreTrainedConfig = field(repr=False)

    @property
    def final_width(self) -> int:
        """OPT-350m projects the stream where others have their final norm."""
        return getattr(self.config, "word_embed_proj_dim", self.width)


@dataclass(frozen=True)
class Architecture:
    model_type: str
    decoder: Stack
    """Or the only stack of an encoder."""
    is_encoder: bool
    block_kinds: tuple[str, ...]
    """For each block of the decoder, such as "full_attention"."""
    max_tokens: int | None
    vocabulary_size: int
    bos_token_id: int | None
    eos_token_ids: tuple[int, ...]
    logit_scale: float
    logit_cap: float | None
    sees: bool
    """Whether it takes images."""
    tower: Stack | None
    vision: VisionFamily | None
    """The geometry of its visual tokens, if that is known."""
    image_token_id: int | None
    around_image: tuple[list[int], list[int]]
    """Tokens that templates, and not the processor, put before and after an image."""
    n_image_blocks: int
    """Image features enter the stream before this many blocks, from the first on."""
    why_plain: str | None
    """Why it cannot run on a prefix tree, as far as its configuration tells."""
    can_pad: bool
    """Whether prompts of different lengths can share a batch on the plain path."""
    watcher: Watcher = field(repr=False, compare=False)

    @property
    def shares_prefixes(self) -> bool:
        """Whether it can run on a prefix tree, and without the tokens after the last wanted one."""
        return self.why_plain is None

    @property
    def reads_text(self) -> bool:
        return self.model_type not in encoders.N_CLASS_TOKENS

    @property
    def looks_both_ways(self) -> bool:
        """Whether every token sees every other."""
        return self.is_encoder and self.model_type not in encoders.CAUSAL_ENCODERS

    @property
    def is_prefix_model(self) -> bool:
        return bool(self.vision and self.vision.is_prefix_model)

    @property
    def is_recurrent(self) -> bool:
        return "linear_attention" in self.block_kinds

    def window(self, layer: int) -> int | None:
        """A block's sliding window, in the types whose attention is not told of it."""
        config = self.decoder.config
        slides = self.block_kinds[layer] == "sliding_attention" or not hasattr(
            config, "layer_types"
        )
        return config.sliding_window if config.model_type in WINDOW_IN_MASK and slides else None

    def stack(self, name: StackName) -> Stack:
        if name == "decoder":
            return self.decoder
        if not self.reads_text:
            raise InputError(
                f"{self.model_type} is a vision tower itself. Use the site 'residual'."
            )
        if not (self.tower and self.vision and self.vision.tower):
            raise InputError(f"The layout of a vision tower is not known for {self.model_type}.")
        return self.tower

    @property
    def calls(self) -> Calls:
        """It loads the weights."""
        return self.watcher.calls(self.blocks)

    def site(self, name: str) -> Site:
        return find_site(name)

    def layers(self, site_name: str = "residual") -> list[Layer]:
        """Every layer of a site, in order of depth."""
        return list(self.row_shapes(site_name))

    def choose_layers(self, site_name: str, wanted: Layers) -> list[Layer]:
        """As `layers.choose_layers`, but it says why a block lacks the site."""
        site = self.site(site_name)
        available = self.layers(site_name)
        if wanted is not None and not site.is_stream:
            for layer in choose_layers(wanted, range(self.stack(site.stack).n_blocks)):
                if layer not in available:
                    raise InputError(
                        f"Block {layer} has {site.lacking}, so no site {site_name!r}. The layers "
                        f"that have it are {describe(available)}."
                    )
        return choose_layers(wanted, available)

    def row_shape(self, tap: Tap) -> tuple[int, ...]:
        """Of one token's values. That of a pattern leaves out the keys."""
        shapes = self.row_shapes(tap.site)
        if tap.layer not in shapes:
            self.choose_layers(tap.site, [tap.layer])
            raise InputError(f"A layer is one number or 'final', not {tap.layer!r}.")
        return shapes[tap.layer]

    def row_shapes(self, site_name: str) -> Mapping[Layer, tuple[int, ...]]:
        """By layer. They can differ, as Qwen3.5's two kinds of heads do."""
        site = self.site(site_name)
        stack = self.stack(site.stack)
        layers: list[Layer] = [*range(stack.n_blocks)]
        if site.is_stream:
            layers.append(stack.n_blocks)
            has_norm = self.vision and self.vision.tower and self.vision.tower.norm
            widths: dict[Layer, tuple[int, ...]] = dict.fromkeys(layers, (stack.width,))
            if site.stack == "decoder" or has_norm:
                widths["final"] = (stack.final_width,)
            return widths
        if site.joins_stream:
            return dict.fromkeys(layers, (stack.width,))
        if site.name == PATTERN:
            return {layer: shape[:1] for layer, shape in self.row_shapes("queries").items()}
        shapes = self.calls.site_shapes(site, stack.config) if site.stack == "decoder" else {}
        if not shapes:
            raise InputError(
                f"The blocks of {self.model_type} have {site.lacking}, so no site {site_name!r}."
            )
        return shapes

    def blocks(self, module: PreTrainedModel, stack: StackName = "decoder") -> nn.ModuleList:
        """A stack's blocks in the loaded model."""
        n_blocks = self.stack(stack).n_blocks
        if stack == "tower":
            assert self.vision and self.vision.tower
            return module.base_model.get_submodule(self.vision.tower.blocks)
        for whole in (module.get_decoder(), module):
            for path, part in whole.named_modules():
                is_list = isinstance(part, nn.ModuleList) and len(part) == n_blocks
                if is_list and not any(word in path for word in _NOT_THE_DECODER):
                    return part
        raise InputError(
            f"{type(module).__name__} has no list of {n_blocks} blocks that each run once, so it "
            "is "
            "not traced. Its activations can be brought in with cache_from_arrays."
        )

    def logits(self, scores: Float[Tensor, "*row token"]) -> Float[Tensor, "*row token"]:
        """The model's logits, from the output of its vocabulary head."""
        scaled = scores if self.logit_scale == 1 else scores * self.logit_scale
        return (scaled / self.logit_cap).tanh() * self.logit_cap if self.logit_cap else scaled


def architecture_of(config: PreTrainedConfig, watcher: Watcher) -> Architecture:
    text = config.get_text_config()
    tower = getattr(config, "vision_config", None)
    vision = vision_family(config)
    reads_text = config.model_type not in encoders.N_CLASS_TOKENS
    if config.is_encoder_decoder or (reads_text and not hasattr(text, "vocab_size")):
        raise InputError(
            f"Models of the type {config.model_type} are not traced. Decoders, text encoders, ViT, "
            "DINOv2, CLIP and SigLIP are. For any other, see cache_from_arrays."
        )
    is_encoder = encoders.is_encoder(config)
    sees = tower is not None or not reads_text
    n_blocks = text.num_hidden_layers
    depends_on_length = _rope_depends_on_length(text)
    block_kinds = tuple(getattr(text, "layer_types", None) or ["full_attention"] * n_blocks)
    eos = getattr(text, "eos_token_id", None)
    patch_id = encoders.TOKEN_IDS[encoders.PATCH]
    why_plain = "it is an encoder" if is_encoder else vision and vision.why_plain
    is_batched = _depends_on_batch(config)
    if is_batched:
        why_plain = why_plain or "its 8-bit products depend on all the tokens in a pass"
    return Architecture(
        model_type=config.model_type,
        decoder=Stack(n_blocks, text.hidden_size, text),
        is_encoder=is_encoder,
        block_kinds=block_kinds,
        max_tokens=_max_tokens(text),
        vocabulary_size=text.vocab_size if reads_text else len(encoders.TOKEN_IDS),
        bos_token_id=getattr(text, "bos_token_id", None),
        eos_token_ids=(eos,) if isinstance(eos, int) else tuple(eos or ()),
        logit_scale=_number(text, "logit_scale") / _number(text, "logits_scaling"),
        logit_cap=getattr(text, "final_logit_softcapping", None),
        sees=sees,
        tower=None if tower is None else _tower_stack(tower),
        vision=vision,
        image_token_id=getattr(config, "image_token_id", None if reads_text else patch_id),
        around_image=(_ids(config, "vision_start_token_id"), _ids(config, "vision_end_token_id")),
        n_image_blocks=max(len(getattr(tower, "deepstack_visual_indexes", None) or ()), 1),
        why_plain=why_plain
        or _why_plain(text, block_kinds, lacks_geometry=sees and vision is None),
        can_pad=not (tower is not None or depends_on_length or is_batched),
        watcher=watcher,
    )


def _why_plain(
    text: PreTrainedConfig, block_kinds: Sequence[str], *, lacks_geometry: bool
) -> str | None:
    kinds = {"full_attention", "sliding_attention"}
    if text.model_type in DELTA_NETS:
        kinds.add("linear_attention")
    if others := set(block_kinds) - kinds:
        return f"it has blocks of the kind {', '.join(sorted(others))}"
    if text.model_type not in TREE_DECODERS:
        return f"{text.model_type} is not among the types that are known to be exact on the tree"
    if _rope_depends_on_length(text):
        return "its rotary frequencies depend on the length"
    return "its visual tokens cannot be placed" if lacks_geometry else None


def _depends_on_batch(config: PreTrainedConfig) -> bool:
    """LLM.int8() keeps a feature in full precision if any token has a large value there."""
    quantisation = dict(getattr(config, "quantization_config", None) or {})
    return bool(quantisation.get("load_in_8bit") or quantisation.get("_load_in_8bit"))


def _max_tokens(text: PreTrainedConfig) -> int | None:
    n_positions = max(getattr(text, "max_position_embeddings", None) or 0, 0)
    if n_positions and text.model_type in encoders.COUNT_FROM_PADDING:
        return int(n_positions - text.pad_token_id - 1)
    return n_positions or None


def _ids(config: PreTrainedConfig, name: str) -> list[int]:
    id = getattr(config, name, None)
    return [] if id is None else [id]


def _number(config: PreTrainedConfig, name: str) -> float:
    return float(getattr(config, name, None) or 1)


def _tower_stack(config: PreTrainedConfig) -> Stack | None:
    n_blocks = getattr(config, "depth", None) or getattr(config, "num_hidden_layers", None)
    width = getattr(config, "embed_dim", None) or getattr(config, "hidden_size", None)
    return Stack(n_blocks, width, config) if n_blocks and width else None


def _rope_depends_on_length(config: PreTrainedConfig) -> bool:
    """Whether rotary frequencies change with the longest sequence in a pass."""
    rope = str(getattr(config, "rope_parameters", None))
    return "dynamic" in rope or "longrope" in rope
