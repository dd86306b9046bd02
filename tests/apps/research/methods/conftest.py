import pytest
import tiny_backbones
import torch


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    """The [model] table of a small ViT."""
    torch.manual_seed(0)
    return {"name": "pretrained", "source": tiny_backbones.save_vit(tmp_path_factory.mktemp("vit"))}


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    torch.manual_seed(0)
    return {"name": "pretrained", "source": tiny_backbones.save_bert(tmp_path_factory.mktemp("bert"))}


@pytest.fixture(scope="session")
def text_folder(tmp_path_factory):
    return tiny_backbones.write_text5(tmp_path_factory.mktemp("text"))
