"""An image's own `detail` overrides the server's."""

from tests.support.checkpoints import noise
from tests.support.serving import image, serving


def test_high_detail_is_every_tile_and_low_detail_is_one(model):
    picture = noise(160, 40)
    low, full = (
        model.generate("Read.", [picture], detail=each, max_tokens=1).prompt_tokens
        for each in ("low", "full")
    )
    with serving(model, detail="low") as served:
        parts = (image(picture), image(picture, detail="low"), image(picture, detail="high"))
        tokens = [served.chat(part, "Read.", max_tokens=1).usage.prompt_tokens for part in parts]
    assert tokens == [low, low, full] and low < full
