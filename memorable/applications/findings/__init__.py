"""The parts of ``audit``: one file for each kind of finding, and the report."""
