import numpy as np
import pytest
from scipy import ndimage

from fedseg.imaging.resampling import apply_separable, resample


@pytest.mark.parametrize("shape", [(9, 30, 4), (41, 7, 23), (1, 1, 1)])
def test_banded_product_equals_dense_product(shape):
    rng = np.random.default_rng(0)
    volumes = rng.random((2, 20, 19, 11))
    # A tall band matrix has blocks of rows that are all zero.
    matrices = [np.tril(np.triu(rng.random(size), -2), 3) for size in zip(shape, volumes.shape[1:], strict=True)]
    expected = np.einsum("cdhw,zd,yh,xw->czyx", volumes, *matrices, optimize=True)
    np.testing.assert_allclose(apply_separable(volumes, matrices), expected)


def test_downsampling_averages_and_upsampling_interpolates():
    volume = np.random.default_rng(0).random((2, 4, 6, 8), np.float32)
    np.testing.assert_allclose(
        resample(volume, (2, 2, 2)), volume.reshape(2, 2, 2, 3, 2, 4, 2).mean((2, 4, 6)), rtol=1e-5
    )
    zoomed = ndimage.zoom(volume, (1, 2, 2, 2), order=1, grid_mode=True, mode="nearest")
    np.testing.assert_allclose(resample(volume, (0.5, 0.5, 0.5)), zoomed, rtol=1e-5)
