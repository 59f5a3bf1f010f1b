import numpy as np
import pytest
import xarray as xr

import sepdask as sd
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image
from sepdask.io.image.views import channel_indices, cropped, parse_region, with_channels

VALUES = np.arange(3 * 4 * 5 * 6).reshape(3, 4, 5, 6)


@pytest.fixture
def source():
    x = xr.Variable("x", 1000 + 500.0 * np.arange(6), {"units": "nm"})
    coords = {"c": ["DAPI", "0", "GFP", "RFP"], "x": x}
    return as_image(xr.DataArray(VALUES, dims=tuple("zcyx"), coords=coords))


@pytest.mark.parametrize(
    ("channel", "indices"),
    [(None, (0, 1, 2, 3)), (0, (0,)), ("0", (1,)), ("3", (3,)), (["gfp", 0], (2, 0))],
)
def test_channels_by_index_or_name(source, channel, indices):
    assert channel_indices(source, channel) == indices


@pytest.mark.parametrize("channel", [4, -1, "Cy5", True, 1.5, [], [0, "DAPI"]])
def test_other_channels_are_refused(source, channel):
    with pytest.raises(sd.InputError, match=r"2 \(GFP\)|only once"):
        channel_indices(source, channel)


@pytest.mark.parametrize("region", ["1:2,:", "0:4,:,:", "2:2,:,:", "1,2,3", "::2,:,:", (1, 2, 3)])
def test_other_regions_are_refused(source, region):
    with pytest.raises(sd.InputError, match="region is"):
        parse_region(source, region)


def test_a_view_has_its_own_pixels_place_and_fingerprint(source):
    view = cropped(with_channels(source, [3, 0]), "1:2, :, -4:")
    expected = VALUES[1:2, [3, 0], :, 2:].swapaxes(0, 1)
    np.testing.assert_array_equal(view.read(Region.whole(view.spatial_shape)), expected)
    assert (view.channel_names, view.origin) == (("RFP", "DAPI"), {"z": 1, "y": 0, "x": 2000})
    assert view.fingerprint() != cropped(with_channels(source, [3, 1]), "1:2,:,2:").fingerprint()


def test_voxel_size_overrides_and_keeps_the_origin(source):
    scaled = as_image(source, voxel_size=(2, 0.25, 0.25))
    assert (scaled.voxel_size, scaled.origin) == ((2, 0.25, 0.25), {"x": 1})
    for wrong in [(1, 1), (1, 0, 1), (1, 1, np.nan), "111", 1]:
        with pytest.raises(sd.InputError, match="z, y, x"):
            as_image(source, voxel_size=wrong)
