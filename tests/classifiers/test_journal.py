import torch

from askvit.classifiers.journal import QueryJournal

IMAGES = torch.arange(4.0).view(4, 1, 1, 1)


def run_with_journal(path, *batches):
    """Return the answers of a function that doubles its input, and the images that it was called on."""
    queried_values = []

    def double_values(images):
        queried_values.extend(images.flatten().tolist())
        return 2 * images.flatten(1)

    journal = QueryJournal(path)
    answers = torch.cat([journal.get_answers(batch, double_values) for batch in batches])
    journal.close()
    return answers.flatten().tolist(), queried_values


def test_a_rerun_queries_only_new_images_at_any_batch_size(tmp_path):
    run_with_journal(tmp_path / "journal", IMAGES[:1], IMAGES[2:3])

    assert run_with_journal(tmp_path / "journal", IMAGES) == ([0, 2, 4, 6], [1, 3])


def test_an_answer_is_replayed_once_in_each_run(tmp_path):
    run_with_journal(tmp_path / "journal", IMAGES)
    run_with_journal(tmp_path / "journal", IMAGES[:2])

    _, queried_values = run_with_journal(tmp_path / "journal", IMAGES, IMAGES[1:2])

    assert queried_values == [1]
