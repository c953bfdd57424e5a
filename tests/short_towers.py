"""SmolVLM with one block of its vision tower, which is most of what an image costs."""

from transformers import AutoConfig

_stock = AutoConfig.from_pretrained


def with_a_short_tower(*arguments, **options):
    loaded = _stock(*arguments, **options)
    config = loaded[0] if options.get("return_unused_kwargs") else loaded
    if config.model_type == "idefics3":
        config.vision_config.num_hidden_layers = 1
    return loaded


if __name__ == "__main__":  # in a notebook's own process
    AutoConfig.from_pretrained = with_a_short_tower
