"""The Gaussian process finds the noise, covers the truth, and draws it."""

import numpy as np
from matplotlib.image import imread

from examples import gaussian_process


def test_the_posterior_covers_the_truth_and_doubts_where_it_has_no_data(tmp_path):
    picture = tmp_path / "new folder" / "posterior.png"
    kernel, places, mean, deviation = gaussian_process.main(["--picture", str(picture)])
    assert abs(np.exp(kernel.log_noise) / gaussian_process.NOISE - 1) < 0.25
    assert (abs(mean - gaussian_process.truth(places)) < 3 * deviation).all()
    assert deviation[abs(places - 0.25) < 0.2].min() > 3 * deviation[abs(places + 3.5) < 1].max()
    assert imread(picture).std() > 0.05
