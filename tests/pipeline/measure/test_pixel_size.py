from dataclasses import replace

import numpy as np
import pytest

from data_prep.errors import InputError
from pipeline.measure.pixel_size import select_pixel_size
from tests.pipeline.measure.helpers import NO_VESSELS, make_photo


@pytest.mark.parametrize(
    ("pixel_size", "message"),
    [(6, r"is 6 mm, but 0.0005 to 0.3 mm .*micrometres, give --pixel-size 0.006"), (6e-6, "in metres"), (0.4, "per")],
)
def test_an_implausible_pixel_size_is_rejected_with_the_likely_unit(pixel_size, message):
    with pytest.raises(InputError, match=message):
        select_pixel_size(make_photo(NO_VESSELS), pixel_size)


def test_the_option_overrides_a_recorded_pixel_size_and_a_placeholder_is_ignored():
    photo = replace(make_photo(NO_VESSELS), pixel_size=0.01)
    assert [select_pixel_size(photo, override)[0] for override in (None, 0.02)] == [0.01, 0.02]
    assert select_pixel_size(replace(photo, pixel_size=1.0), None)[0] is None
    with pytest.raises(InputError, match="4000x1 pixels"):
        select_pixel_size(make_photo(np.ones((1, 4000))), 0.2)
