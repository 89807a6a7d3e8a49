"""The table of old names, as a whole."""

import pickle
import pkgutil

import pytest
from helpers import run_python

from pyembed import _stored


def test_every_old_name_below_the_front_ends_leads_to_its_new_one():
    for old, new in _stored.NAMES.items():
        if not old.startswith(_stored.FRONT_ENDS) and not new.startswith(_stored.FRONT_ENDS):
            module, name = old.split(":")
            found = pickle.loads(f"\x80\x04c{module}\n{name}\n.".encode("latin-1"))
            assert found == pkgutil.resolve_name(new), old


def test_a_name_that_never_was_is_an_error():
    with pytest.raises(AttributeError, match="nothing"):
        pickle.loads(b"cpyembed._bag\nnothing\n.")


def test_an_old_name_works_as_the_first_use_of_the_package():
    run_python(
        r"""
        import pickle, sys

        assert pickle.loads(b"cpyembed._bag\nembedding\n.") is sys.modules["pyembed"].embedding
        assert not {"torch", "safetensors", "xxhash"} & set(sys.modules)
        """
    )
