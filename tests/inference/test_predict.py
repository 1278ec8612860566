import shutil

import askvit


def test_moved_run_directory_predicts(run, color_directory):
    moved_directory = shutil.copytree(run, "moved")

    (prediction,) = askvit.predict(moved_directory, color_directory / "red/0.png")

    assert prediction.class_name == "red"
