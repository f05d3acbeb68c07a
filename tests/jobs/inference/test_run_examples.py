import doctest

import pytest

from tensorspan import jobs


@pytest.mark.slow
def test_the_examples_of_a_runs_methods_run_after_that_of_the_class(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    methods = [method for name, method in vars(jobs.Run).items() if callable(method) and not name.startswith("_")]
    assert all(">>>" in method.__doc__ for method in methods)
    text = "\n\n".join(thing.__doc__ for thing in (jobs.Run, *methods))
    example = doctest.DocTestParser().get_doctest(text, {"spark": spark, "jobs": jobs}, "Run", None, 0)
    assert not doctest.DocTestRunner().run(example).failed
