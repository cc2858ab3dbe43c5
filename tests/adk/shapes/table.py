"""The table of shapes. Importing a module enters its shapes."""

from tests.adk.shapes import tools, trees, workflows  # noqa: F401
from tests.adk.shapes.parts import SHAPES

__all__ = ["SHAPES"]
