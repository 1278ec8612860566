import json

import pytest
import torch

from askvit import InputError
from askvit.runtime.preprocess_config import PreprocessConfig


@pytest.mark.parametrize("class_name", ["OneFormerImageProcessor", "AutoImageProcessor", "Trainer"])
def test_stored_processor_that_could_read_files_is_refused(class_name):
    preprocessing = PreprocessConfig((3, 4, 4), processor=json.dumps({"image_processor_type": class_name}))

    with pytest.raises(InputError, match="not an image processor"):
        preprocessing(torch.zeros(1, 3, 8, 8))
