"""Real checkpoints with one block of their vision tower, which is most of an image's cost."""

from transformers import AutoConfig

_stock = AutoConfig.from_pretrained


def with_a_short_tower(*arguments, **options):
    config = _stock(*arguments, **options)
    if hasattr(config, "vision_config"):
        config.vision_config.num_hidden_layers = 1
    return config


if __name__ == "__main__":  # in a notebook's own process
    AutoConfig.from_pretrained = with_a_short_tower
