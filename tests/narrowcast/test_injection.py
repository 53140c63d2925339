import pytest

import narrowcast
from support import tiny_model


def test_saving_is_refused_before_anything_is_written(tmp_path):
    model = tiny_model()
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8"}})
    with pytest.raises(NotImplementedError, match="Keep the original checkpoint"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
