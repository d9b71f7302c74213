import pytest
import torch

from tests.diffusion.tiny import flux_pipeline


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def pipeline_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    flux_pipeline().save_pretrained(folder)
    return folder
