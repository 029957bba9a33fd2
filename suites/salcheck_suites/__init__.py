"""Ready suites. Each entry point returns the path of its suite file."""

from pathlib import Path

HERE = Path(__file__).parent


def glyphlab() -> Path:
    """A small CNN on generated glyphs: three explainers against four randomizations."""
    return HERE / "glyphlab.toml"


def imagenet() -> Path:
    """Pretrained ResNet-18 on scikit-image's photos (extra `hub`)."""
    return HERE / "imagenet.toml"


def adebayo() -> Path:
    """The protocol of "Sanity Checks for Saliency Maps" on MNIST digits (extra `paper`)."""
    return HERE / "adebayo.toml"


def batchnorm() -> Path:
    """A preregistered ablation on generated glyphs: batch norm against none."""
    return HERE / "batchnorm.toml"


def shapes() -> Path:
    """A small U-Net that segments generated shapes: three explainers against the cascade."""
    return HERE / "shapes.toml"


def sentiment() -> Path:
    """DistilBERT, fine-tuned on SST-2, on model-written film reviews (extra `hub`)."""
    return HERE / "sentiment.toml"


def tabular() -> Path:
    """A small MLP on scikit-learn's breast cancer table."""
    return HERE / "tabular.toml"
