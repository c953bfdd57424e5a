"""SmolVLM with one block of its vision tower, which is most of what an image costs."""

from interp.models import model

_load_module = model.load_module


def with_a_short_tower(recipe, config, **options):
    module = _load_module(recipe, config, **options)
    if config.model_type == "idefics3":
        del module.model.vision_model.encoder.layers[1:]
        module.config.vision_config.num_hidden_layers = 1
    return module


def shorten_towers(set_attribute=setattr):
    from_pretrained = model.transformers.AutoConfig.from_pretrained

    def short_config(*arguments, **options):
        config = from_pretrained(*arguments, **options)
        if config.model_type == "idefics3":
            config.vision_config.num_hidden_layers = 1
        return config

    set_attribute(model.transformers.AutoConfig, "from_pretrained", short_config)
    set_attribute(model, "load_module", with_a_short_tower)


if __name__ == "__main__":  # in a notebook's own process
    shorten_towers()
