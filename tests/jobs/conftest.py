import pytest
from clicks import CONFIG, click_table

from tensorspan import jobs


@pytest.fixture(scope="session")
def trained(spark, tmp_path_factory):
    """The folder of a small run on `click_table()`, with a feature of every kind."""
    import pyarrow.csv

    folder = tmp_path_factory.mktemp("trained")
    pyarrow.csv.write_csv(click_table(), folder / "clicks.csv")
    jobs.train(folder / "clicks.csv", folder / "run", CONFIG)
    return folder
