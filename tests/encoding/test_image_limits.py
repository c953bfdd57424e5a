"""An image reaches the model at the size, and with the tokens around it, that were meant."""

from dataclasses import replace

import pytest
import transformers as tf

import interp
from tests import checkpoints
from tests.reference import DEVICE, noise

PHOTO = interp.Example("photo", "What is this?", image=noise(1280, 960))


@pytest.mark.parametrize("family", checkpoints.VISION_FAMILIES)
def test_one_option_limits_an_images_tokens_in_every_family(checkpoint, family):
    model = interp.load_model(checkpoint(family), max_image_tokens=100, device=DEVICE)
    table = interp.capture(model, [PHOTO], tokens="all", layers=0).table()
    assert 36 <= (table["image"] == 0).sum() <= 100


def test_a_limit_that_a_model_cannot_meet_is_refused(checkpoint):
    with pytest.raises(interp.InputError, match="max_image_tokens"):
        interp.capture(interp.load_model(checkpoint("llava"), max_image_tokens=10), [PHOTO])


def test_a_length_is_refused_where_the_size_is_an_area(checkpoint):
    with pytest.raises(interp.InputError, match=r"is an area.*max_image_tokens"):
        interp.load_model(checkpoint("qwen3_5"), processor_options={"size": {"longest_edge": 1024}})


@pytest.mark.filterwarnings("error:An image takes")
def test_a_huge_photo_is_announced_before_the_model_runs(checkpoint, n_tokens_run):
    photo = interp.Example("big", "?", image=noise(4000, 3000))
    model = interp.load_model(checkpoint("qwen3_5"))
    with pytest.raises(interp.InputError, match=r"11,\d+ tokens.*max_image_tokens"):
        interp.capture(model, [photo], layers=0)
    model.architecture = replace(model.architecture, max_tokens=2**18)
    with pytest.raises(UserWarning, match=r"11,\d+ tokens.*max_image_tokens"):
        interp.capture(model, [photo], layers=0)
    assert not n_tokens_run


def test_qwen_wraps_an_image_without_a_template_too(tiny):
    model = tiny("qwen3_5")
    example = interp.Example("a", "Hi", image=noise(256, 256), chat=False)
    ids = interp.capture(model, [example], tokens="all", layers=0).table()["token_id"].tolist()
    assert model.tokenizer.decode(ids) == f"<|vision_start|>{'<|image_pad|>' * 64}<|vision_end|>Hi"


@pytest.mark.skipif(tf.utils.is_torchvision_available(), reason="Pixtral then loads")
def test_pixtral_gets_the_processor_that_its_checkpoint_names(checkpoint):
    with pytest.raises(interp.InputError, match="PixtralProcessor requires the Torchvision"):
        interp.load_model(checkpoint("pixtral"))
