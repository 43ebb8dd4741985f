import errno
import inspect
import pickle

import pytest

from nvstore.base import errors

CLASSES = [
    each for each in vars(errors).values() if inspect.isclass(each) and issubclass(each, OSError)
]


@pytest.mark.parametrize("kind", CLASSES)
def test_an_error_survives_pickling(kind):
    copy = pickle.loads(pickle.dumps(kind("the cause")))
    assert (type(copy), copy.errno, str(copy)) == (kind, kind.code, "the cause")


def test_an_aborted_round_keeps_its_ranks():
    error = errors.CheckpointAborted("late", ranks=[3, 1])
    assert pickle.loads(pickle.dumps(error)).ranks == error.again().ranks == (3, 1)


def test_an_error_of_a_later_release_keeps_its_errno():
    error = errors.rebuild("NotInventedYet", errno.ENOSPC, "full")
    assert (type(error), error.errno, str(error)) == (errors.Error, errno.ENOSPC, "full")
