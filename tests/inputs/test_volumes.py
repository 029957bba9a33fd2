import pickle

import nibabel
import numpy as np
import pytest
import torch
from torch import nn

from salcheck.errors import SalcheckError
from salcheck.inputs.data import DataTable, load_data
from salcheck.inputs.models import LoadedModel

VOLUMES = np.random.default_rng(0).normal(size=(2, 5, 6, 7)).astype(np.float32)


def save(path, values, affine=(1, 1, 1, 1), scaling=None):
    path.parent.mkdir(exist_ok=True, parents=True)
    volume = nibabel.Nifti1Image(values, np.diag(affine))
    if scaling:
        volume.header.set_slope_inter(*scaling)
    nibabel.save(volume, path)


def load(base, channels=1, **keys):
    model = nn.Sequential(nn.Conv3d(channels, 2, 1), nn.AdaptiveAvgPool3d(1), nn.Flatten())
    return load_data(DataTable(**{"inputs": "v"} | keys), base, LoadedModel(model))


@pytest.fixture
def base(tmp_path):
    save(tmp_path / "v/ill/s.1.nii.gz", VOLUMES[0])
    save(tmp_path / "v/well/s.2.nii", VOLUMES[1])
    save(tmp_path / "m/s.1_seg.nii", (VOLUMES[0] > 0).astype(np.uint8) * 2)
    save(tmp_path / "m/s.2.nii.gz", (VOLUMES[1] > 0).astype(np.float32))
    return tmp_path


def test_a_folder_of_volumes_with_classes_masks_and_metadata(base):
    (base / "m.csv").write_text("file,site\ns.2,b\ns.1.nii.gz,a\n")
    data = load(base, masks="m", valid="m", metadata="m.csv", group="site")
    np.testing.assert_array_equal(data.inputs, VOLUMES[:, None])
    np.testing.assert_array_equal(data.masks, VOLUMES > 0)
    np.testing.assert_array_equal(data.valid, VOLUMES > 0)
    assert (data.labels.tolist(), data.groups.tolist()) == ([0, 1], ["a", "b"])


def test_volumes_are_streamed_and_equal_those_of_monai(base, monkeypatch):
    from monai.transforms import LoadImage

    monkeypatch.setattr("salcheck.inputs.rows.KEPT_BYTES", 100)
    streamed = pickle.loads(pickle.dumps(load(base).inputs))
    expected = LoadImage(ensure_channel_first=True)(base / "v/well/s.2.nii")
    assert torch.equal(streamed[1], expected.as_tensor())


def test_one_file_with_channels_and_a_slope(tmp_path):
    stored = (VOLUMES * 100).astype(np.int16)
    save(tmp_path / "a.nii", np.moveaxis(stored, 0, -1), scaling=(0.5, -1024))
    save(tmp_path / "m.nii", (stored[0] > 0).astype(np.uint8))
    data = load(tmp_path, 2, inputs="a.nii", masks="m.nii")
    np.testing.assert_array_equal(data.inputs, [stored * 0.5 - 1024])
    np.testing.assert_array_equal(data.masks, stored[:1] > 0)


def test_faults_are_named(base, monkeypatch):
    save(base / "m/s.2.nii.gz", VOLUMES[1], (-1, 1, 1, 1))
    with pytest.raises(SalcheckError, match=r"s\.2\.nii\.gz point to LAS.*to RAS"):
        load(base, masks="m")
    save(base / "v/well/s.2.nii", VOLUMES[1, :4])
    with pytest.raises(SalcheckError, match=r"s\.2\.nii has the shape \[4, 6, 7\]"):
        load(base)
    (base / "v/well/s.2.nii").write_text("damaged")
    with pytest.raises(SalcheckError, match=r"cannot read the volume.*s\.2\.nii"):
        load(base)
    monkeypatch.setattr("salcheck.inputs.volumes.MAX_VOXELS", 5 * 6 * 7 - 1)
    with pytest.raises(SalcheckError, match="more voxels than the limit"):
        load(base)
    monkeypatch.setattr("salcheck.inputs.volumes.find_spec", lambda name: None)
    with pytest.raises(SalcheckError, match="pip install nibabel"):
        load(base)
