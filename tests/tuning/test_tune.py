import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_allclose
from references import rms

from jaxlpa import (
    Contrast,
    Huber,
    LeastFavorable,
    Lepski,
    Neighbors,
    Poisson,
    Settings,
    denoise,
    smooth,
    tune,
)

X = np.linspace(0, 1, 1000)
TRUTH = np.sin(12 * X) + 0.5 * np.sin(31 * X)


@pytest.mark.slow
@pytest.mark.parametrize("distribution", ["standard_normal", "standard_cauchy"])
def test_cross_validation_finds_near_optimal_bandwidth(distribution, rng):
    y = TRUTH + 0.3 * getattr(rng, distribution)(1000)
    settings = tune(smooth, X, y, bandwidth="fixed", degree=1, steps=12, progress=False)
    errors = [
        rms(smooth(X, y, bandwidth=h, degree=1).value - TRUTH) for h in np.geomspace(0.02, 0.3, 30)
    ]
    assert rms(smooth(X, y, **settings).value - TRUTH) < 1.1 * min(errors)


def make_speckle_images(rng):
    """Return (clean, noisy) with single-pixel detail that the defaults remove as outliers."""
    clean = 100 + 60.0 * (rng.random((64, 64)) < 0.05)
    return clean, clean + 5 * rng.standard_normal(clean.shape)


@pytest.mark.slow
def test_supervised_tuning_reduces_error_on_new_image(rng, capsys):
    clean, noisy = make_speckle_images(rng)
    settings = tune(denoise, noisy, clean=clean, steps=15)
    assert "16/16" in capsys.readouterr().err
    clean, noisy = make_speckle_images(rng)
    assert rms(denoise(noisy, **settings) - clean) < 0.7 * rms(denoise(noisy) - clean)


@pytest.mark.parametrize(
    "options",
    [
        {"bandwidth": 0.25, "degree": 1, "kernel": "tricube", "contrast": Huber(0.5)},
        {"bandwidth": (1.0, 2.0), "contrast": "minimax", "scale": 2.0, "spike_width": 4},
        {"bandwidth": Lepski(1.5, [1, 2], per_axis=True)},
        {"bandwidth": datetime.timedelta(days=3), "scale": Poisson(2.0, 1.0)},
        {"bandwidth": Neighbors(fraction=0.2), "contrast": LeastFavorable(0.1, 3.0)},
    ],
)
def test_settings_round_trip_through_toml(options, tmp_path):
    Settings("smooth", **options).save(tmp_path / "s.toml")
    assert dict(Settings.load(tmp_path / "s.toml")) == options


def test_load_reads_format_version_1(tmp_path):
    text = """format_version = 1
    [smooth]
    contrast = "huber"
    bandwidth = {name = "lepski", threshold = 3}"""
    (tmp_path / "s.toml").write_text(text, encoding="utf-8-sig")
    assert dict(Settings.load(tmp_path / "s.toml")) == {"contrast": Huber(), "bandwidth": Lepski(3)}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("format_version = 2\n[denoise]", "format_version"),
        ("color = 1\n[denoise]", "color"),
        ("[denoise]\nstrenght = 1", "strenght"),
        ("[denoise]\nstrength = -1", "strength"),
        ("[denoise]\nstrength = nan", "strength"),
        ("[denoise]\nleniency = true", "leniency"),
        ("[denoise]\nspike_width = 50", "spike_width"),
        ("[smooth]\ndegree = 1.5", "degree"),
        ("[smooth]\nkernel = 'round'", "kernel"),
        ("[smooth]\nbandwidth = [1, 0]", "bandwidth"),
        ("[smooth]\nbandwidth = {name = 'lepski', threshold = 0}", "threshold"),
        ("[smooth]\ncontrast = {name = 'huber', k = 1}", "contrast: k"),
        ("[smooth]\ncontrast = 'os.system'", "contrast"),
        ("[smooth", "s.toml"),
    ],
)
def test_load_rejects_invalid_file_and_names_the_key(text, expected_message, tmp_path):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(ValueError, match=expected_message):
        Settings.load(tmp_path / "s.toml")


def test_save_rejects_user_defined_contrast_and_writes_nothing(tmp_path):
    class UserContrast(Contrast):
        def rho(self, r):
            return r**2

    with pytest.raises(ValueError, match="contrast has the user-defined type UserContrast"):
        Settings("smooth", contrast=UserContrast()).save(tmp_path / "s.toml")
    assert not list(tmp_path.iterdir())


def test_cli_reads_settings_file_and_options_override_it(run_cli, rng):
    _, noisy = make_speckle_images(rng)
    tifffile.imwrite("in.tif", noisy)
    Settings("denoise", strength=0.5, leniency=3).save("d.toml")
    assert run_cli("denoise in.tif out.tif --settings d.toml --strength 2")[0] == 0
    assert_allclose(tifffile.imread("out.tif"), denoise(noisy, strength=2, leniency=3), atol=1e-3)

    x, y = X[:200], rng.standard_normal(200)
    pd.DataFrame({"x": x, "y": y}).to_csv("in.csv", index=False)
    Settings("smooth", bandwidth=Lepski(0.5)).save("s.toml")
    assert run_cli("smooth in.csv --settings s.toml --out out.csv")[0] == 0
    expected = smooth(x, y, bandwidth=Lepski(0.5)).value
    assert_allclose(pd.read_csv("out.csv").y_smooth, expected, atol=1e-4)
    status, _, errors = run_cli("smooth in.csv --settings d.toml --out new.csv")
    assert status == 1 and "for denoise" in errors and not Path("new.csv").exists()
