"""Marks for tests of what some Pythons cannot install."""

import sys

import pytest

needs_kenlm = pytest.mark.skipif(sys.version_info >= (3, 13), reason="kenlm does not build on Python 3.13")
