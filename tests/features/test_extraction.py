import io

import numpy as np
import pytest
from PIL import Image

from otoflow.config.recipe import Augmentation, Encoder
from otoflow.data.dataset import get_image_key
from otoflow.features import extraction
from otoflow.images.augment import create_augmented_view
from otoflow.images.decode import decode_image
from otoflow.networks.encoder_identity import compute_encoder_id
from otoflow.serialization import compute_sha256
from tests.images.test_decode import encode_image
from tests.images.test_field_of_view import paste_into_frame

TWO_VIEWS = Augmentation(views=2)


@pytest.fixture
def image(store, jpeg):
    store.write(get_image_key(compute_sha256(jpeg)), jpeg)
    return compute_sha256(jpeg)


@pytest.fixture
def encoder_calls(monkeypatch):
    """A list that gains one element each time the encoder runs."""
    calls, embed = [], extraction.compute_embedding
    monkeypatch.setattr(
        extraction, "compute_embedding", lambda *arguments: calls.append(1) or embed(*arguments)
    )
    return calls


def test_rows_are_the_features_of_the_seeded_views(store, image, jpeg):
    rows = extraction.extract_view_features(store, [image], Encoder(), TWO_VIEWS)[0]
    for view_index, row in enumerate(rows):
        expected = extraction.compute_embedding(
            Encoder(), create_augmented_view(decode_image(jpeg, 224), image, view_index, TWO_VIEWS)
        )
        np.testing.assert_allclose(row, expected, rtol=1e-3, atol=1e-4)


def test_only_uncached_views_are_computed(store, image, encoder_calls):
    first = extraction.extract_view_features(store, [image], Encoder(), TWO_VIEWS)
    assert np.array_equal(extraction.extract_view_features(store, [image], Encoder(), TWO_VIEWS), first)
    assert len(encoder_calls) == 3
    reseeded = extraction.extract_view_features(store, [image], Encoder(), TWO_VIEWS.replace(seed=1))
    assert len(encoder_calls) == 5
    assert not np.allclose(reseeded[0, 1], first[0, 1])


def test_a_truncated_cache_file_is_replaced(store, image):
    expected = extraction.extract_image_features(store, [image], Encoder())
    (key,) = store.keys("features")
    store.write(key, store.read(key, 500))
    assert np.array_equal(extraction.extract_image_features(store, [image], Encoder()), expected)


@pytest.mark.parametrize("is_reframed", [False, True])
def test_whole_frame_features_are_reused_only_for_an_image_that_is_not_cropped(store, jpeg, is_reframed):
    data = (
        encode_image(paste_into_frame(Image.open(io.BytesIO(jpeg)), (900, 640), (500, 90)))
        if is_reframed
        else jpeg
    )
    store.write(get_image_key(compute_sha256(data)), data)
    expected = extraction.compute_embedding(Encoder(), decode_image(data, 224))
    buffer = io.BytesIO()
    np.save(buffer, np.full((1, len(expected)), 7, np.float16))
    store.write(f"features/{compute_sha256(data)}/{compute_encoder_id(Encoder())}.npy", buffer.getvalue())
    actual = extraction.extract_image_features(store, [compute_sha256(data)], Encoder())[0]
    np.testing.assert_allclose(actual, expected if is_reframed else 7, rtol=1e-3, atol=1e-4)
